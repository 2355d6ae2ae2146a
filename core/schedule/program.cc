#include "core/schedule/program.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/ir/dataflow.h"
#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

bool same_layout(const Value& a, const Value& b) {
  return a.dtype == b.dtype && a.device == b.device && a.shape == b.shape && a.strides == b.strides;
}

}  // namespace

class Lowerer::Run {
 public:
  explicit Run(const Lowerer& owner)
      : owner_(owner),
        graph_(owner.graph_),
        latest_(graph_.values.size(), kNone),
        returned_at_(graph_.values.size()),
        first_step_(graph_.nodes.size(), kNone) {}

  Program run(const Schedule& schedule) {
    program_.steps.reserve(graph_.nodes.size() + schedule.runs.size());
    for (const Input& input : graph_.inputs) add_slot(input.value, kNone);
    std::vector<Transfer> transfers = schedule.transfers;
    std::ranges::stable_sort(transfers, {}, &Transfer::store);
    std::vector<SlotId> leaving;  // By transfer.
    std::vector<int> begins;      // By run: its first step, views included.
    for (std::size_t at = 0; at <= schedule.runs.size(); ++at) {
      if (at == schedule.backward_begin) end_forward();
      begins.push_back(static_cast<int>(program_.steps.size()));
      while (leaving.size() < transfers.size() && transfers[leaving.size()].store == at) {
        const ValueId storage = transfers[leaving.size()].storage;
        leaving.push_back(latest_[storage]);
        returned_at_[storage] = static_cast<SlotId>(program_.slots.size());
      }
      if (at < schedule.runs.size()) emit(schedule.runs[at]);
    }
    for (std::size_t t = 0; t < transfers.size(); ++t) {
      const auto& [storage, store, release, fetch] = transfers[t];
      if (schedule.sends_gradient(transfers[t])) {
        program_.sends.push_back({begins[store] - 1, begins[release]});
      } else {
        program_.transfers.push_back({leaving[t], begins[store], begins[release], begins[fetch],
                                      next_read(leaving[t], begins[fetch])});
      }
    }
    find_exposed();
    find_read_ahead();
    shield_python_backwards();
    return std::move(program_);
  }

 private:
  void end_forward() {
    for (const Output& output : graph_.outputs) program_.outputs.push_back(slot_of(output.value));
    program_.backward_begin = program_.steps.size();
    // Backward makes its own views, so that only storages are stashed.
    std::ranges::fill(returned_at_, static_cast<SlotId>(program_.slots.size()));
  }

  [[nodiscard]] int next_read(SlotId storage, int from) const {
    while (std::ranges::count(program_.steps[from].reads, storage) == 0) ++from;
    return from;
  }

  SlotId add_slot(ValueId value, int step) {
    const auto slot = static_cast<SlotId>(program_.slots.size());
    latest_[value] = slot;
    program_.slots.push_back(
        {value, latest_[graph_.root(value)], step, owner_.is_gradient_[value]});
    return slot;
  }

  [[nodiscard]] bool is_current(ValueId value) const {
    const ValueId root = graph_.root(value);
    return latest_[value] != kNone && (value == root || latest_[value] >= returned_at_[root]) &&
           program_.slots[latest_[value]].storage == latest_[root];
  }

  // Makes the views between the value and the latest run of its root, if they are not there.
  SlotId slot_of(ValueId value) {
    std::vector<NodeId> chain;
    for (ValueId v = value; !is_current(v); v = owner_.operands_[chain.back()].front()) {
      chain.push_back(graph_.values[v].producer);
    }
    std::for_each(chain.rbegin(), chain.rend(), [&](NodeId view) { emit(view); });
    return latest_[value];
  }

  void emit(NodeId n) {
    const Node& node = graph_.nodes[n];
    Step step{.node = n};
    step.reads.reserve(owner_.operands_[n].size() + node.writes.size());
    for (const ValueId value : owner_.operands_[n]) step.reads.push_back(slot_of(value));
    for (const Write& write : node.writes) step.reads.push_back(slot_of(graph_.root(write.target)));

    const auto index = static_cast<int>(program_.steps.size());
    for (const ValueId v : node.results)
      step.fills.push_back(v == kNone ? kNone : add_slot(v, index));
    for (const Write& write : node.writes) step.fills.push_back(add_slot(write.result, index));
    if (first_step_[n] == kNone) {
      first_step_[n] = index;
    } else if (!graph_.is_view(n)) {
      step.repeat = true;
      program_.steps[first_step_[n]].saves_random = node.random;
    }
    step.reusable = owner_.reusable_[n];
    program_.steps.push_back(std::move(step));
  }

  void find_exposed() {
    std::vector<bool> read(program_.slots.size());
    std::vector<bool> reread(program_.slots.size());
    std::vector<bool> saved_by_eager(graph_.values.size());
    for (std::size_t s = program_.backward_begin; s < program_.steps.size(); ++s) {
      const Step& step = program_.steps[s];
      const Node& node = graph_.nodes[step.node];
      for (int i = 0; std::cmp_less(i, step.reads.size()); ++i) {
        read[step.reads[i]] = true;
        const SlotId storage = program_.slots[step.reads[i]].storage;
        const bool only_repeats =
            step.repeat || (node.body && std::ranges::count(node.body->recomputed_from, i) > 0);
        if (only_repeats || node.op == ops::kChunked) reread[storage] = true;
        if (!only_repeats && !graph_.is_view(step.node)) {
          saved_by_eager[program_.slots[storage].value] = true;
        }
      }
    }
    std::set<SlotId> reachable;
    for (SlotId slot = 0; std::cmp_less(slot, graph_.inputs.size()); ++slot) reachable.insert(slot);
    for (const SlotId slot : program_.outputs) reachable.insert(program_.slots[slot].storage);
    for (const SlotId slot : reachable) {
      if (!read[slot]) continue;
      const bool saved = saved_by_eager[program_.slots[slot].value];
      const InputKind kind = std::cmp_less(slot, graph_.inputs.size()) ? graph_.inputs[slot].kind
                                                                       : InputKind::kArgument;
      const bool copied = kind == InputKind::kBuffer || (kind == InputKind::kArgument && !saved);
      program_.exposed.push_back({slot, saved, copied, reread[slot]});
    }
  }

  // Arguments are left out: labels, for one, may be changed once their gradient is known.
  void find_read_ahead() {
    std::set<SlotId> weights;
    for (std::size_t s = 0; s < program_.backward_begin; ++s) {
      if (graph_.nodes[program_.steps[s].node].op != ops::kChunked) continue;
      for (const SlotId read : program_.steps[s].reads) {
        const SlotId slot = program_.slots[read].storage;
        if (std::cmp_less(slot, graph_.inputs.size()) &&
            graph_.inputs[slot].kind == InputKind::kParameter) {
          weights.insert(slot);
        }
      }
    }
    for (const Exposed& exposed : program_.exposed) {
      if (exposed.feeds_recomputation) weights.erase(exposed.slot);
    }
    program_.read_ahead.assign(weights.begin(), weights.end());
  }

  void shield_python_backwards() {
    std::vector<bool> recomputed_from(program_.slots.size());
    for (std::size_t s = program_.steps.size(); s-- > program_.backward_begin;) {
      Step& step = program_.steps[s];
      for (int i = 0; std::cmp_less(i, step.reads.size()); ++i) {
        const SlotId storage = program_.slots[step.reads[i]].storage;
        const Value& value = graph_.values[program_.slots[storage].value];
        if (step.repeat) {
          recomputed_from[storage] = true;
        } else if (graph_.nodes[step.node].op == ops::kPythonBackward && recomputed_from[storage] &&
                   value.producer != kNone && value.kind == ValueKind::kTensor) {
          step.shielded.push_back(i);
        }
      }
    }
  }

  const Lowerer& owner_;
  const Graph& graph_;
  Program program_;
  std::vector<SlotId> latest_;  // By value.
  // By root: its views in earlier slots would have held its memory while it was away.
  std::vector<SlotId> returned_at_;
  std::vector<int> first_step_;  // By node.
};

Lowerer::Lowerer(const Graph& graph) : graph_(graph), is_gradient_(Dataflow(graph).gradient) {
  for (const Node& node : graph.nodes) {
    operands_.push_back(operands(node));
    reusable_.push_back(reusable_operands(graph, node));
  }
}

Program Lowerer::lower(const Schedule& schedule) const {
  return Run(*this).run(schedule);
}

namespace {

// Marks the steps whose results the marked ones read, without entering `excluded` steps.
void close_over_reads(const Program& program, std::vector<bool>& marked,
                      const std::vector<bool>& excluded) {
  for (std::size_t s = program.steps.size(); s-- > program.backward_begin;) {
    if (excluded[s]) marked[s] = false;
    if (!marked[s]) continue;
    for (const SlotId slot : program.steps[s].reads) {
      const int maker = program.slots[slot].step;
      if (std::cmp_greater_equal(maker, program.backward_begin)) marked[maker] = true;
    }
  }
}

}  // namespace

std::vector<int> reusable_operands(const Graph& graph, const Node& node) {
  std::vector<int> positions;
  const bool is_pointwise =
      node.pointwise && node.writes.empty() && defined_values(node).size() == 1;
  if (!is_pointwise && (!node.body || node.body->reusable.empty())) return positions;
  const Value& result = graph.values[defined_values(node).front()];
  const std::vector<ValueId> read = operands(node);
  for (int i = 0; std::cmp_less(i, read.size()); ++i) {
    if (node.body && std::ranges::count(node.body->reusable, i) == 0) continue;
    if (i > 0 && op_info(node.op).contraction.products > 0) break;  // Its factors are read again.
    const ValueId root = graph.root(read[i]);
    const auto overlaps = [&](ValueId other) {
      return other != read[i] && graph.root(other) == root;
    };
    if (!graph.is_input(root) && same_layout(graph.values[read[i]], result) &&
        graph.values[root].bytes == result.bytes && std::ranges::none_of(read, overlaps)) {
      positions.push_back(i);
    }
  }
  return positions;
}

Program lower(const Graph& graph, const Schedule& schedule) {
  verify(graph, schedule);
  return Lowerer(graph).lower(schedule);
}

BackwardSelection select_backward(const Graph& graph, const Program& program,
                                  const std::vector<bool>& seeded,
                                  const std::vector<bool>& wanted) {
  const std::size_t count = program.steps.size();
  BackwardSelection selection{std::vector<bool>(count), std::vector<bool>(program.slots.size())};
  std::vector<bool> unreached(count);
  std::vector<bool> left_out(count);
  for (std::size_t s = program.backward_begin; s < count; ++s) {
    const Step& step = program.steps[s];
    const Node& node = graph.nodes[step.node];
    const bool tangent = node.op == ops::kTangent;
    bool reads_gradient = tangent;
    bool reached = tangent && seeded[index_argument(node)];
    for (const SlotId slot : step.reads) {
      if (!program.slots[slot].gradient) continue;
      reads_gradient = true;
      reached = reached || !unreached[program.slots[slot].step];
    }
    unreached[s] = reads_gradient && !reached;
    const bool asked = hands_over(node) && (wanted.empty() || wanted[s]);
    selection.runs[s] = asked || (wanted.empty() && !step.repeat && keeps_its_order(node));
    left_out[s] = hands_over(node) && (!asked || unreached[s]);
  }
  close_over_reads(program, selection.runs, unreached);

  // As in eager, a later call may not pass through a backward node that this one has run.
  std::vector<bool> spent(count);
  for (std::size_t s = program.backward_begin; s < count; ++s) {
    spent[s] = selection.runs[s] && graph.nodes[program.steps[s].node].phase == Phase::kBackward;
  }
  close_over_reads(program, left_out, spent);
  for (std::size_t s = program.backward_begin; s < count; ++s) {
    if (!left_out[s]) continue;
    for (const SlotId slot : program.steps[s].reads) {
      selection.spared[slot] = std::cmp_less(program.slots[slot].step, program.backward_begin);
    }
  }
  return selection;
}

std::vector<int> last_reads(const Program& program, const BackwardSelection& selection) {
  std::vector<int> last(program.slots.size(), kNone);
  for (int s = 0; std::cmp_less(s, program.steps.size()); ++s) {
    if (!selection.runs[s]) continue;
    for (const SlotId slot : program.steps[s].reads) last[program.slots[slot].storage] = s;
  }
  return last;
}

}  // namespace lowtide
