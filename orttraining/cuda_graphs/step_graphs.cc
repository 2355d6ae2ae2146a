#include "orttraining/cuda_graphs/step_graphs.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/schedule/simulate.h"

namespace lowtide {

StepGraphs::StepGraphs(std::shared_ptr<GraphDevice> device,
                       std::shared_ptr<const Executable> executable,
                       std::shared_ptr<const Program> program, Bindings symbols,
                       std::vector<Bytes> scratch, Bytes room)
    : device_(std::move(device)),
      executable_(std::move(executable)),
      program_(std::move(program)),
      symbols_(std::move(symbols)),
      scratch_(std::move(scratch)),
      forward_(find_stretches(executable_->graph, *program_, executable_->planned.str())),
      room_(room),
      recordings_(program_->steps.size()),
      too_large_(program_->steps.size()) {}

const Stretches* StepGraphs::stretches(const std::vector<bool>* selection) {
  const std::scoped_lock lock(mutex_);
  if (status_.closed) return nullptr;
  if (selection == nullptr) return &forward_;
  if (!backward_) {
    selection_ = *selection;
    backward_ =
        find_stretches(executable_->graph, *program_, executable_->planned.str(), selection);
  }
  return *selection == selection_ ? &*backward_ : nullptr;
}

std::optional<std::vector<at::Tensor>> StepGraphs::run(const Stretch& stretch,
                                                       std::span<const at::Tensor> inputs) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || status_.closed || too_large_[stretch.first]) return std::nullopt;
  Recording* recording = recordings_[stretch.first].get();
  if (recording == nullptr) recording = record(stretch, inputs);
  if (recording == nullptr || would_overwrite_results(*recording)) return std::nullopt;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (recording->accepts(i, inputs[i])) continue;
    if (is_weight(stretch, stretch.inputs[i])) discard();
    return std::nullopt;
  }
  ++status_.replays;
  return recording->replay(inputs);
}

Recording* StepGraphs::record(const Stretch& stretch, std::span<const at::Tensor> inputs) {
  const Bytes held = std::max(status_.bytes, device_->traits().fixed_bytes);
  if (most_needed(stretch) > room_ - held) {
    too_large_[stretch.first] = true;
    return nullptr;
  }
  std::vector<bool> stays;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto gave = [&](const auto& earlier) { return earlier && earlier->gave(inputs[i]); };
    stays.push_back(inputs[i].defined() && (is_weight(stretch, stretch.inputs[i]) ||
                                            std::ranges::any_of(recordings_, gave)));
  }
  std::unique_ptr<Recording>& recording = recordings_[stretch.first];
  try {
    recording = std::make_unique<Recording>(
        *device_, Recording::Source{*executable_, *program_, symbols_, stretch}, inputs, stays,
        pooled_.empty() ? nullptr : pooled_.back());
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    status_.failure =
        concat("from ", executable_->graph.describe(program_->steps[stretch.first].node),
               " on: ", text.substr(0, text.find('\n')));
    discard();
    return nullptr;
  }
  pooled_.push_back(recording.get());
  ++status_.graphs;
  status_.bytes = held + recording->bytes();
  if (status_.bytes <= room_) return recording.get();
  status_.failure = "they took more memory than foreseen";
  discard();
  return nullptr;
}

// The results of later recordings may lie where this one has its temporaries.
bool StepGraphs::would_overwrite_results(const Recording& recording) const {
  return std::any_of(std::ranges::find(pooled_, &recording), pooled_.end(),
                     [](const Recording* later) { return later->is_in_use(); });
}

// Backward reads a private copy of a small buffer.
bool StepGraphs::is_weight(const Stretch& stretch, SlotId slot) const {
  const std::vector<Input>& inputs = executable_->graph.inputs;
  if (std::cmp_greater_equal(slot, inputs.size())) return false;
  return inputs[slot].kind == InputKind::kParameter ||
         (inputs[slot].kind == InputKind::kBuffer &&
          std::cmp_less(stretch.first, program_->backward_begin));
}

// As if no memory were reused. Results exist twice: as they are checked, and as they are copied.
Bytes StepGraphs::most_needed(const Stretch& stretch) const {
  const Graph& graph = executable_->graph;
  const std::vector<Bytes> sizes = storage_bytes(graph, complete_bindings(graph, symbols_));
  const auto size = [&](SlotId slot) {
    return slot == kNone ? 0 : sizes[program_->slots[slot].value];
  };
  Bytes bytes = device_->traits().bytes_per_graph;
  for (const SlotId slot : stretch.inputs) bytes += is_weight(stretch, slot) ? 0 : size(slot);
  Bytes workspace = 0;  // Each is freed before the next is taken.
  for (const int s : stretch.steps) {
    const Step& step = program_->steps[s];
    workspace = std::max(workspace, scratch_[step.node]);
    for (const SlotId slot : step.fills) bytes += size(slot);
  }
  Bytes largest = 0;
  for (const Stretch::Output& output : stretch.outputs) {
    bytes += 2 * size(output.slot);
    largest = std::max(largest, size(output.slot));
  }
  return bytes + workspace + (4 * largest);  // With the temporaries of a comparison.
}

void StepGraphs::discard() {
  pooled_.clear();
  std::ranges::fill(recordings_, nullptr);
  status_.closed = true;
  status_.graphs = 0;
  status_.bytes = 0;
}

void StepGraphs::set_room(Bytes room) {
  const std::scoped_lock lock(mutex_);
  room_ = room;
  if (status_.bytes > room) discard();
}

void StepGraphs::close() {
  const std::scoped_lock lock(mutex_);
  discard();
}

StepGraphs::Status StepGraphs::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

}  // namespace lowtide
