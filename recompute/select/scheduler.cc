#include "recompute/select/scheduler.h"

#include <algorithm>

namespace lowtide {

bool is_dropped(const Activations& activations, const std::vector<Demand>& demands,
                ValueId storage) {
  if (!activations.recomputable(storage)) return false;
  return demands[storage] == Demand::kFree ? !activations.stashed[storage]
                                           : demands[storage] == Demand::kRecompute;
}

Schedule schedule_recomputation(const Activations& activations,
                                const std::vector<Demand>& demands) {
  const Schedule& captured = activations.captured;
  Schedule schedule = captured;
  schedule.runs.resize(captured.backward_begin);
  std::vector<bool> repeated(activations.graph.nodes.size());
  std::vector<NodeId> group;  // One backward node, and the recomputations that it sets off.
  for (std::size_t at = captured.backward_begin; at < captured.runs.size(); ++at) {
    group.assign(1, captured.runs[at]);
    for (std::size_t i = 0; i < group.size(); ++i) {
      for (const ValueId storage : activations.flow.reads[group[i]]) {
        if (!is_dropped(activations, demands, storage)) continue;
        const NodeId producer = activations.producer(storage);
        if (!repeated[producer]) group.push_back(producer);
        repeated[producer] = true;
      }
    }
    // The graph's order is topological, and puts the backward node last.
    std::ranges::sort(group);
    schedule.runs.insert(schedule.runs.end(), group.begin(), group.end());
  }
  return schedule;
}

}  // namespace lowtide
