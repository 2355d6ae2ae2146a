#include "core/schedule/simulate.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace lowtide {
namespace {

constexpr int kForever = Occupancy::kForever;

// PyTorch's CUDA allocator leaves a remainder of up to 1 MiB on a block that is larger than that,
// for which 1% is allowed.
Bytes with_remainder(Bytes exact) {
  constexpr Bytes kLarge = Bytes{1} << 20;
  const Bytes slack = exact > kLarge ? std::min(kLarge, exact / 100) : 0;
  return cuda_block_bytes(std::max<Bytes>(exact, 0) + slack);
}

class Simulation {
 public:
  Simulation(const Graph& graph, const Program& program, std::vector<Bytes> bytes,
             const Usage& usage)
      : graph_(graph),
        program_(program),
        usage_(usage),
        bytes_(std::move(bytes)),
        between_(bytes_between(graph, bytes_, usage)),
        selection_(select_backward(graph, program, usage.seeded)),
        turn_(static_cast<int>(program.backward_begin)),
        born_(program.slots.size(), kForever),
        dies_(program.slots.size(), kNone),
        change_(program.steps.size() + 2) {}

  void run(const std::vector<Bytes>& scratch) {
    find_lifetimes();
    find_stays_of_weights();
    const std::vector<int> last_read = dies_;
    for (std::size_t k = 0; k < program_.outputs.size(); ++k) {
      keep_until(program_.outputs[k], usage_.held[k] ? kForever : turn_);
    }
    if (!usage_.stepping.inputs.empty()) step_weights();
    for (int s = 0; std::cmp_less(s, program_.steps.size()); ++s) {
      if (!runs(s)) continue;
      Bytes passing = workspace(s, scratch);
      for_each_takeover(s, [&](SlotId result, SlotId operand) {
        passing -= std::min(size(result), size(operand));
      });
      occupy(moment(s), moment(s), passing);
    }
    for (SlotId slot = 0; std::cmp_less(slot, born_.size()); ++slot) {
      if (born_[slot] != kForever) occupy(born_[slot], dies_[slot], size(slot));
    }
    for (const SlotTransfer& transfer : program_.transfers) {
      if (born_[transfer.slot] == kForever) continue;
      const Absence absence{transfer.release <= turn_ ? transfer.release : moment(transfer.release),
                            std::min(moment(transfer.fetch) - 1, dies_[transfer.slot])};
      if (absence.first > absence.last + 1) continue;
      absences_.emplace(transfer.slot, absence);
      occupy(absence.first, absence.last, -size(transfer.slot));
    }
    for (const Exposed& exposed : program_.exposed) {
      const Bytes bytes = size(exposed.slot);
      if (!exposed.copied_if_small || bytes > kSnapshotLimit) continue;
      // The copy takes the place of an output, which lives on only if the caller holds it.
      const int last = dies_[exposed.slot] == kForever ? last_read[exposed.slot] : turn_;
      occupy(turn_, is_input(exposed.slot) ? kForever : std::max(last, turn_), bytes);
    }
    occupy(turn_, turn_, between_);
    occupy(turn_ + 1, kForever, usage_.beside);
  }

  [[nodiscard]] MemoryForecast summarize() const {
    MemoryForecast forecast;
    Bytes held = 0;
    int peak_moment = kNone;
    for (int at = 0; std::cmp_less(at, change_.size()); ++at) {
      held += change_[at];
      Bytes& own = at <= turn_ ? forecast.forward_peak : forecast.backward_peak;
      own = std::max(own, at == turn_ ? held - between_ : held);
      if (held <= forecast.peak) continue;
      forecast.peak = held;
      peak_moment = at;
    }
    forecast.peak_step = peak_moment < turn_ ? peak_moment : peak_moment - 1;
    std::vector<bool> is_returned(born_.size());
    for (const SlotId output : program_.outputs) is_returned[storage(output)] = true;
    for (SlotId slot = 0; std::cmp_less(slot, born_.size()); ++slot) {
      if (is_on_device(slot, turn_) && dies_[slot] > turn_) {
        forecast.stashed += size(slot);
        if (is_returned[slot]) forecast.stashed_outputs += size(slot);
      }
      if (is_on_device(slot, peak_moment) && size(slot) > 0) {
        forecast.live_at_peak.push_back(program_.slots[slot].value);
      }
    }
    std::ranges::stable_sort(forecast.live_at_peak, std::greater<>(),
                             [&](ValueId value) { return bytes_[value]; });
    return forecast;
  }

  [[nodiscard]] Occupancy occupancy() const {
    Occupancy result{.deaths = dies_, .runs = selection_.runs};
    std::partial_sum(change_.begin(), change_.end() - 1, std::back_inserter(result.levels));
    std::fill_n(result.runs.begin(), turn_, true);
    return result;
  }

  // Comes after run(), whose counts it uses up.
  BlockForecast large_blocks(const Bindings& sizes, const std::vector<Bytes>& scratch,
                             Bytes least) {
    const int end = static_cast<int>(change_.size()) - 2;
    BlockForecast forecast;
    std::vector<int> block_of(program_.slots.size(), kNone);
    std::vector<Bytes> counted;  // By block.
    const auto last_on_device = [&](SlotId slot, int now) {
      int last = std::min(dies_[slot], end);
      for (auto [away, stop] = absences_.equal_range(slot); away != stop; ++away) {
        if (now < away->second.first) last = std::min(last, away->second.first - 1);
      }
      return last;
    };
    const auto allocate = [&](int step, SlotId slot, int now, int transfer = kNone) {
      const Bytes bytes = graph_.values[program_.slots[slot].value].bytes.evaluate_integer(sizes);
      if (size(slot) == 0 || bytes <= least) return;
      block_of[slot] = static_cast<int>(forecast.blocks.size());
      forecast.blocks.push_back(
          {step, slot, now, std::max(last_on_device(slot, now), now), bytes, transfer});
      counted.push_back(size(slot));
    };
    std::multimap<int, int> fetches;  // Transfers, by step.
    for (int t = 0; std::cmp_less(t, program_.transfers.size()); ++t) {
      fetches.emplace(program_.transfers[t].fetch, t);
    }
    for (int s = 0; std::cmp_less(s, program_.steps.size()); ++s) {
      for (auto [fetch, stop] = fetches.equal_range(s); fetch != stop; ++fetch) {
        const SlotId slot = program_.transfers[fetch->second].slot;
        if (born_[slot] != kForever && moment(s) <= dies_[slot]) {
          allocate(kNone, slot, moment(s), fetch->second);
        }
      }
      if (!runs(s)) continue;
      const Step& step = program_.steps[s];
      std::vector<SlotId> fresh = step.fills;
      for_each_takeover(s, [&](SlotId result, SlotId operand) {
        std::erase(fresh, result);
        if (block_of[operand] == kNone) return;
        block_of[result] = block_of[operand];
        forecast.blocks[block_of[result]].last = last_on_device(result, moment(s));
      });
      if (hands_over(graph_.nodes[step.node])) continue;  // Autograd allocates what it gives.
      for (const SlotId slot : fresh) {
        if (slot != kNone && storage(slot) == slot) allocate(s, slot, moment(s));
      }
      if (const Bytes bytes = workspace(s, scratch); bytes > least) {
        forecast.blocks.push_back({s, kNone, moment(s), moment(s), bytes});
        counted.push_back(bytes);
      }
    }
    forecast.peak = summarize().peak;
    for (std::size_t b = 0; b < counted.size(); ++b) {
      occupy(forecast.blocks[b].first, forecast.blocks[b].last, -counted[b]);
    }
    change_.pop_back();  // Blocks that stay were not listed past the end.
    forecast.rest = summarize().peak;
    return forecast;
  }

 private:
  struct Absence {
    int first, last;  // Moments, both inclusive.
  };

  [[nodiscard]] bool is_input(SlotId slot) const { return program_.slots[slot].step == kNone; }
  [[nodiscard]] bool runs(int step) const { return step < turn_ || selection_.runs[step]; }
  [[nodiscard]] int moment(int step) const { return step < turn_ ? step : step + 1; }
  [[nodiscard]] SlotId storage(SlotId slot) const { return program_.slots[slot].storage; }
  [[nodiscard]] Bytes size(SlotId slot) const { return bytes_[program_.slots[slot].value]; }

  void keep_until(SlotId slot, int last) {
    dies_[storage(slot)] = std::max(dies_[storage(slot)], last);
  }

  // Both ends are inclusive.
  void occupy(int first, int last, Bytes bytes) {
    change_[first] += bytes;
    if (last != kForever) change_[last + 1] -= bytes;
  }

  void find_lifetimes() {
    for (int s = 0; std::cmp_less(s, program_.steps.size()); ++s) {
      const Step& step = program_.steps[s];
      if (!runs(s)) {
        // Forward cannot know which gradients will come, so it stashes for all of them.
        for (const SlotId slot : step.reads) {
          if (program_.slots[slot].step < turn_ && !is_input(storage(slot))) {
            keep_until(slot, selection_.spared[slot] ? kForever : turn_);
          }
        }
        continue;
      }
      const bool stays = leaves_gradient(graph_, graph_.nodes[step.node], usage_);
      for (const SlotId slot : step.reads) keep_until(slot, stays ? kForever : moment(s));
      for (const SlotId slot : step.fills) {
        if (slot == kNone || storage(slot) != slot) continue;
        born_[slot] = moment(s);
        keep_until(slot, moment(s));
      }
    }
  }

  // A streamed weight counts from the start, where its first absence begins.
  void find_stays_of_weights() {
    for (const SlotTransfer& transfer : program_.transfers) {
      if (is_input(transfer.slot) && usage_.streams(transfer.slot) && dies_[transfer.slot] != kNone)
        born_[transfer.slot] = 0;
    }
    for (const auto& [step, release] : program_.sends) {
      const Step& handing = program_.steps[step];
      if (runs(step) && usage_.streams(index_argument(graph_.nodes[handing.node]))) {
        keep_until(handing.reads.front(), moment(release) - 1);
      }
    }
  }

  // Autograd takes gradients in order, so one that waits for its weight's last read delays the
  // rest.
  void step_weights() {
    const std::vector<int> last_read = last_reads(program_, selection_);
    int taken = kNone;
    Bytes workspace = 0;  // Counted at `taken` so far.
    for (int s = turn_; std::cmp_less(s, program_.steps.size()); ++s) {
      const Step& step = program_.steps[s];
      const Node& node = graph_.nodes[step.node];
      if (!runs(s) || node.op != ops::kGradient || step.reads.empty() ||
          !usage_.stepping.covers(index_argument(node)) || usage_.streams(index_argument(node))) {
        continue;
      }
      const SlotId weight = index_argument(node);
      if (const int ready = std::max(s, last_read[weight]); ready > taken) {
        taken = ready;
        workspace = 0;
      }
      keep_until(step.reads.front(), moment(taken));
      const Bytes more =
          usage_.stepping.workspace_for(size(storage(step.reads.front()))) - workspace;
      if (more <= 0) continue;
      occupy(moment(taken), moment(taken), more);
      workspace += more;
    }
  }

  [[nodiscard]] bool is_on_device(SlotId slot, int at) const {
    const auto [first, stop] = absences_.equal_range(slot);
    return born_[slot] <= at && at <= dies_[slot] && std::none_of(first, stop, [&](const auto& a) {
             return a.second.first <= at && at <= a.second.last;
           });
  }

  [[nodiscard]] Bytes workspace(int s, const std::vector<Bytes>& scratch) const {
    const Step& step = program_.steps[s];
    Bytes bytes = scratch.empty() ? 0 : scratch[step.node];
    for (const int i : step.shielded) bytes += size(storage(step.reads[i]));
    return bytes;
  }

  // Visits each result that takes over the storage of a dying operand instead of allocating.
  template <typename Visit>
  void for_each_takeover(int s, const Visit& visit) const {
    const Step& step = program_.steps[s];
    const Node& node = graph_.nodes[step.node];
    const auto offer = [&](SlotId result, std::size_t position) {
      const SlotId operand = storage(step.reads[position]);
      const bool is_dying =
          !is_input(operand) && born_[operand] != kForever && dies_[operand] == moment(s);
      if (is_dying) visit(result, operand);
      return is_dying;
    };
    for (std::size_t back = node.writes.size(); back > 0; --back) {
      offer(step.fills[step.fills.size() - back], step.reads.size() - back);
    }
    const auto result = std::ranges::find_if(step.fills, [](SlotId slot) { return slot != kNone; });
    for (const int i : step.reusable) {
      if (offer(*result, i)) break;
    }
    if (node.op == ops::kTangent && !step.reads.empty() && !usage_.seeded[index_argument(node)]) {
      offer(*result, 0);
    }
  }

  const Graph& graph_;
  const Program& program_;
  const Usage& usage_;
  std::vector<Bytes> bytes_;
  Bytes between_;
  BackwardSelection selection_;
  int turn_;
  std::vector<int> born_, dies_;  // By storage slot. A resident input is never born.
  std::multimap<SlotId, Absence> absences_;
  std::vector<Bytes> change_;  // By moment.
};

}  // namespace

Usage default_usage(const Graph& graph, Stepping stepping) {
  std::vector<bool> differentiable(graph.outputs.size());
  std::vector<bool> scalars(graph.outputs.size());
  for (const Node& node : graph.nodes) {
    if (node.op != ops::kTangent) continue;
    const int k = index_argument(node);
    differentiable[k] = graph.outputs[k].updates == kNone;
    scalars[k] = differentiable[k] && product(graph.values[graph.outputs[k].value].shape) == 1;
  }
  const std::vector<bool>& used = std::ranges::count(scalars, true) > 0 ? scalars : differentiable;
  return {.seeded = used, .held = used, .stepping = std::move(stepping)};
}

Bytes copied_bytes(const Graph& graph, const std::vector<Bytes>& bytes, const Usage& usage) {
  const bool differentiates = std::ranges::count(usage.seeded, true) > 0;
  Bytes sum = 0;
  for (std::size_t k = 0; k < graph.outputs.size(); ++k) {
    const ValueId output = graph.outputs[k].value;
    if ((differentiates ? usage.seeded[k] : usage.held[k]) && !graph.values[output].shape.empty()) {
      sum += bytes[graph.root(output)];
    }
  }
  return sum;
}

Bytes bytes_between(const Graph& graph, const std::vector<Bytes>& bytes, const Usage& usage) {
  return usage.between +
         static_cast<Bytes>(usage.copies * static_cast<double>(copied_bytes(graph, bytes, usage)));
}

bool leaves_gradient(const Graph& graph, const Node& node, const Usage& usage) {
  if (node.op != ops::kGradient) return false;
  const int input = index_argument(node);
  return !usage.stepping.covers(input) && !usage.streams(input) &&
         !(usage.accumulating && graph.inputs[input].kind == InputKind::kParameter);
}

std::string planned_device(const Graph& graph) {
  const auto found =
      std::ranges::find_if(graph.values, [](const Value& value) { return value.device != "cpu"; });
  return found == graph.values.end() ? "cpu" : found->device;
}

std::vector<Bytes> storage_bytes(const Graph& graph, const Bindings& sizes) {
  const std::string device = planned_device(graph);
  std::vector<Bytes> bytes;
  bytes.reserve(graph.values.size());
  for (const Value& value : graph.values) {
    const Bytes exact = value.device == device ? value.bytes.evaluate_integer(sizes) : 0;
    bytes.push_back(device == "cpu" ? std::max<Bytes>(exact, 0) : with_remainder(exact));
  }
  return bytes;
}

MemoryForecast simulate(const Graph& graph, const Program& program, const Bindings& sizes,
                        const Usage& usage, const std::vector<Bytes>& scratch) {
  Simulation simulation(graph, program, storage_bytes(graph, sizes), usage);
  simulation.run(scratch);
  return simulation.summarize();
}

Occupancy occupancy(const Graph& graph, const Program& program, std::vector<Bytes> bytes,
                    const Usage& usage, const std::vector<Bytes>& scratch) {
  Simulation simulation(graph, program, std::move(bytes), usage);
  simulation.run(scratch);
  return simulation.occupancy();
}

BlockForecast forecast_blocks(const Graph& graph, const Program& program, const Bindings& sizes,
                              const Usage& usage, const std::vector<Bytes>& scratch, Bytes least) {
  Simulation simulation(graph, program, storage_bytes(graph, sizes), usage);
  simulation.run(scratch);
  return simulation.large_blocks(sizes, scratch, least);
}

}  // namespace lowtide
