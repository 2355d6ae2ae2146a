#include "orttraining/executor/call.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "orttraining/executor/tensors.h"
#include "orttraining/memory/reserved_cap.h"
#include "orttraining/offload/transfers.h"

namespace lowtide {
namespace {

using Kind = Executable::Kind;

std::string input_name(const Graph& graph, std::size_t index) {
  return storage_name(graph, graph.inputs[index].value);
}

// The graph changes a private copy of an updated input, which no alias of it would see.
void check_updates_are_unshared(const Graph& graph, const std::vector<c10::IValue>& inputs) {
  std::unordered_map<const c10::StorageImpl*, std::size_t> updated;
  const auto storage = [&](std::size_t i) {
    return inputs[i].toTensor().storage().unsafeGetStorageImpl();
  };
  for (const Output& output : graph.outputs) {
    if (output.updates != kNone) updated.emplace(storage(output.updates), output.updates);
  }
  for (std::size_t i = 0; i < inputs.size() && !updated.empty(); ++i) {
    const auto found = inputs[i].isTensor() ? updated.find(storage(i)) : updated.end();
    if (found != updated.end() && found->second != i) {
      throw GraphError(concat("the model changes ", input_name(graph, found->second),
                              " in place, which shares its memory with ", input_name(graph, i)));
    }
  }
}

}  // namespace

Bindings bind_inputs(const Graph& graph, const std::vector<c10::IValue>& inputs) {
  if (inputs.size() != graph.inputs.size()) {
    throw Error(concat("the graph takes ", graph.inputs.size(), " inputs, not ", inputs.size()));
  }
  Bindings symbols;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Value& value = graph.values[graph.inputs[i].value];
    if (value.kind != ValueKind::kScalar) continue;
    symbols[value.name] =
        inputs[i].isDouble() ? Number(inputs[i].toDouble()) : Number(inputs[i].toInt());
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Value& value = graph.values[graph.inputs[i].value];
    if (value.kind == ValueKind::kTensor && !match_sizes(inputs[i].toTensor(), value, symbols)) {
      throw Error(concat(input_name(graph, i), " has the sizes ", inputs[i].toTensor().sizes(),
                         ", which this graph was not captured for"));
    }
  }
  check_updates_are_unshared(graph, inputs);
  return symbols;
}

Call::Call(std::shared_ptr<const Executable> executable, std::shared_ptr<const Program> program,
           std::vector<c10::IValue> inputs, CallState state)
    : executable_(std::move(executable)),
      program_(std::move(program)),
      state_(std::move(state)),
      random_(executable_->devices) {
  try {
    std::vector<at::Tensor> read_ahead;
    for (const SlotId slot : program_->read_ahead) read_ahead.push_back(inputs[slot].toTensor());
    run_forward(std::move(inputs));
    state_.check_sizes = {};
    // PyTorch does not let a CUDA graph read a storage that became copy-on-write outside it.
    exposure_.emplace(executable_, *program_, state_.symbols, read_ahead, !state_.graphs, stash_,
                      outputs_);
    for (const at::Tensor& output : outputs_) {
      output_storages_.push_back(output.storage().getWeakStorageImpl());
    }
  } catch (...) {
    random_.restore();
    throw;
  }
}

void Call::suspend() {
  const auto is_input = [&](const auto& entry) {
    return program_->slots[entry.first].step == kNone;
  };
  stashes_only_inputs_ = std::ranges::all_of(stash_, is_input);
  release_stash();
  is_suspended_ = true;
}

void Call::replace_program(std::shared_ptr<const Program> program) {
  exposure_.reset();
  program_ = std::move(program);
  stashes_only_inputs_ = false;
  state_.arena = {};
  state_.graphs.reset();
}

std::vector<at::Tensor> Call::resume(std::vector<c10::IValue> inputs, bool needs_outputs) {
  const RandomReplay replay(random_);
  state_.measures = false;
  std::vector<at::Tensor> read_ahead;
  for (const SlotId slot : program_->read_ahead) read_ahead.push_back(inputs[slot].toTensor());
  run_forward(std::move(inputs), needs_outputs || !stashes_only_inputs_);
  exposure_.emplace(executable_, *program_, state_.symbols, read_ahead, true, stash_, outputs_);
  is_suspended_ = false;
  std::vector<at::Tensor> returned;
  for (std::size_t k = 0; needs_outputs && k < outputs_.size(); ++k) {
    if (executable_->graph.outputs[k].updates == kNone) returned.push_back(outputs_[k]);
  }
  outputs_.clear();
  return returned;
}

void Call::run_forward(std::vector<c10::IValue> inputs, bool runs_steps) {
  const Program& program = *program_;
  const auto turn = static_cast<int>(program.backward_begin);
  std::optional<ReservedCap> cap;  // A call that is resumed runs inside backward.
  if (state_.most_reserved) cap.emplace(executable_->planned, *state_.most_reserved);
  Frame frame(*executable_, program, state_);
  GraphPass graphs(state_.graphs.get(), frame);
  for (int s = 0; std::cmp_less(s, program.steps.size()); ++s) {
    for (const SlotId slot : program.steps[s].reads) {
      const bool stashed = s >= turn && program.slots[slot].step < turn;
      if (s < turn || (stashed && stash_.try_emplace(slot).second)) frame.expect_read(slot);
    }
  }
  for (const SlotId slot : program.outputs) {
    frame.expect_read(slot);
    frame.expect_read(program.slots[slot].storage);
  }
  is_streamed_.assign(inputs.size(), false);
  for (SlotId slot = 0; std::cmp_less(slot, inputs.size()); ++slot) {
    is_streamed_[slot] = is_streamed(executable_->graph, slot, inputs[slot]);
    if (is_streamed_[slot] && state_.offloader)
      state_.offloader->pin(inputs[slot].toTensor(), executable_->planned);
    frame.fill(slot, std::move(inputs[slot]));
  }

  std::optional<Transfers> transfers;
  if (!program.transfers.empty() || !program.sends.empty()) {
    if (state_.offloader == nullptr)
      throw Error("the schedule offloads, and there is no offloader");
    host_block_ =
        std::make_shared<HostBlock>(state_.offloader, *executable_, program, state_.symbols);
    transfers.emplace(state_.offloader, *executable_, program, frame, host_block_,
                      WeightChecksums(program, executable_->planned));
  }
  for (int s = 0; runs_steps && s < turn; ++s) {
    if (transfers) {
      transfers->depart(s);
      transfers->arrive(s);
      transfers->await(s);
    }
    const std::size_t known = state_.symbols.size();
    if (!graphs.stands_for(s)) frame.run(program.steps[s]);
    if (state_.check_sizes && state_.symbols.size() > known) state_.check_sizes(state_.symbols);
  }
  weight_checksums_.reset();
  if (transfers) {
    transfers->depart(turn);
    weight_checksums_ = transfers->checksums();
  }

  for (auto& [slot, value] : stash_) value = frame.read(slot);
  if (!runs_steps) return;
  for (const SlotId slot : program.outputs) {
    // Views that are made below autograd count their versions apart from their root.
    const at::Tensor root = frame.read(program.slots[slot].storage).toTensor();
    at::Tensor output = frame.read(slot).toTensor().tensor_data();
    if (!root.is_inference()) {
      output.unsafeGetTensorImpl()->set_version_counter(
          root.unsafeGetTensorImpl()->version_counter());
    }
    outputs_.push_back(std::move(output));
  }
}

void Call::release_stash() {
  stash_.clear();
  host_block_.reset();
  exposure_->release();
}

std::vector<bool> Call::held_outputs() const {
  std::vector<bool> held;
  for (std::size_t k = 0; k < output_storages_.size(); ++k) {
    const auto stashed = stash_.find(program_->slots[program_->outputs[k]].storage);
    const bool ours =
        stashed != stash_.end() && stashed->second.toTensor().storage().unsafeGetStorageImpl() ==
                                       output_storages_[k]._unsafe_get_target();
    held.push_back(output_storages_[k].use_count() > (ours ? 1U : 0U));
  }
  return held;
}

BackwardPass::BackwardPass(Call& call, BackwardSelection selection, bool retain)
    : call_(call),
      selection_(std::move(selection)),
      shared_(call.exposure_->shared(call.stash_)),
      frame_(call.executable(), call.program(), call.state_),
      graphs_(call.state_.graphs.get(), frame_, &selection_.runs),
      next_(static_cast<int>(call.program().backward_begin)),
      done_(selection_.runs.size()),
      handed_(selection_.runs.size()) {
  const Program& program = call.program();
  for (int s = 0; std::cmp_less(s, program.steps.size()); ++s) {
    done_[s] = !selection_.runs[s];
    if (done_[s]) continue;
    for (const SlotId slot : program.steps[s].reads) {
      frame_.expect_read(slot);
      if (program.slots[slot].step >= next_) continue;
      if (!call.stash_.contains(slot)) throw Error(std::string(kSecondBackward));
      call.exposure_->check_version(slot);
    }
  }
  // An optimizer that steps in backward must not get a wrong gradient.
  call.exposure_->check_contents(!call.state_.is_one_of_many ||
                                 !call.state_.stepping.inputs.empty());
  for (const auto& [slot, value] : call.stash_) {
    frame_.fill(slot, call.exposure_->current(slot, value));
  }
  if (call.weight_checksums_) {
    transfers_ =
        std::make_unique<Transfers>(call.state_.offloader, call.executable(), program, frame_,
                                    call.host_block_, call.weight_checksums_->for_backward());
  }
  if (!call.state_.stepping.inputs.empty()) last_reads_ = last_reads(program, selection_);
  if (!retain) {
    call.host_block_.reset();
    std::erase_if(call.stash_, [&](const auto& entry) { return !selection_.spared[entry.first]; });
    if (call.stash_.empty()) call.exposure_->release();
  }
}

BackwardPass::~BackwardPass() = default;

void BackwardPass::deliver(int output, at::Tensor tangent) {
  tangents_[output] = std::move(tangent);
}

at::Tensor BackwardPass::gradient_at(int step) {
  if (!selection_.runs[step]) return {};
  std::optional<ReservedCap> cap;
  if (const auto& most = call_.state_.most_reserved) cap.emplace(call_.executable().planned, *most);
  const auto leave = c10::make_scope_exit([&] { frame_.pause(); });
  std::erase_if(postponed_, [&](int s) { return !handed_[step] && try_step(s); });
  if (!handed_[step]) advance_past(step);
  if (!handed_[step]) throw Error("autograd asked for a gradient before it gave its tangents");
  const Node& node = call_.executable().graph.nodes[call_.program().steps[step].node];
  if (node.op == ops::kGradient && call_.state_.stepping.covers(index_argument(node))) {
    finish_reading(index_argument(node));
  }
  if (transfers_ && node.op == ops::kGradient && call_.is_streamed_[index_argument(node)]) {
    run_beside_send(step);
    // A hook may change the weight as soon as it has its gradient.
    transfers_->await_on_host(index_argument(node));
    transfers_->await_send(step);
  }
  return std::move(gradients_.extract(step).mapped());
}

void BackwardPass::finish() {
  const SlotId changed = transfers_ ? transfers_->checksums().changed() : kNone;
  if (changed == kNone) return;
  throw Error(
      changed_since_forward(call_.executable().graph, call_.program().slots[changed].value));
}

// It stops short of whatever would wait on the device for autograd, since no plan counts that.
void BackwardPass::run_beside_send(int step) {
  const Graph& graph = call_.executable().graph;
  const int horizon = transfers_->horizon_of_send(step);
  int last = next_ - 1;
  for (; last < horizon; ++last) {
    const Node& node = graph.nodes[call_.program().steps[last + 1].node];
    if (!hands_over(node) || !selection_.runs[last + 1]) continue;
    if (node.op != ops::kGradient) break;
    const int input = index_argument(node);
    const std::optional<std::int64_t> bytes =
        graph.values[graph.inputs[input].value].bytes.as_integer();
    if (!call_.is_streamed_[input] && bytes.value_or(INT64_MAX) > kSnapshotLimit) break;
  }
  advance_past(last);
}

void BackwardPass::advance_past(int step) {
  for (; next_ <= step; ++next_) {
    if (transfers_) {
      if (std::cmp_greater(next_, call_.program().backward_begin)) transfers_->depart(next_);
      transfers_->arrive(next_);
    }
    if (!done_[next_] && !try_step(next_)) postponed_.push_back(next_);
  }
}

void BackwardPass::finish_reading(SlotId weight) {
  const Program& program = call_.program();
  const auto reads_weight = [&](int s) {
    return std::ranges::any_of(program.steps[s].reads,
                               [&](SlotId slot) { return program.slots[slot].storage == weight; });
  };
  if (last_reads_[weight] >= next_ || std::ranges::any_of(postponed_, reads_weight)) {
    std::erase_if(postponed_, [&](int s) { return try_step(s); });
    advance_past(last_reads_[weight]);
  }
  if (std::ranges::any_of(postponed_, reads_weight)) {
    throw Error(concat(input_name(call_.executable().graph, weight),
                       " cannot be stepped in backward: its gradient is finished, but backward "
                       "still needs its values, as where a detached copy is used"));
  }
}

void BackwardPass::hand_over(int index) {
  const Step& step = call_.program().steps[index];
  const Node& node = call_.executable().graph.nodes[step.node];
  c10::IValue read = frame_.read(step.reads.front());
  at::Tensor gradient = read.isTensor() ? std::move(read).toTensor() : at::Tensor();
  if (transfers_ && gradient.defined() && node.op == ops::kGradient &&
      call_.is_streamed_[index_argument(node)]) {
    gradient = transfers_->send(index, gradient);
  }
  gradients_[index] = std::move(gradient);
  handed_[index] = true;
}

bool BackwardPass::try_step(int index) {
  const Program& program = call_.program();
  const Step& step = program.steps[index];
  for (const SlotId slot : step.reads) {
    const Slot& read = program.slots[slot];
    if (read.step != kNone && !done_[read.step]) return false;
    // A gradient hook may change a weight while backward is under way.
    call_.exposure_->check_version(read.storage);
  }
  if (transfers_) transfers_->await(index);
  const Kind kind = call_.executable().ops[step.node].kind;
  if (!call_.executable().ops[step.node].hands_over) {
    if (!graphs_.stands_for(index, &done_)) frame_.run(step);
  } else if (!handed_[index] && !step.reads.empty()) {
    hand_over(index);
  }
  if (kind == Kind::kTangent) {
    auto tangent = tangents_.extract(index_argument(call_.executable().graph.nodes[step.node]));
    if (tangent.empty()) return false;
    frame_.receive(step.fills.front(), std::move(tangent.mapped()));
  }
  done_[index] = true;
  return true;
}

}  // namespace lowtide
