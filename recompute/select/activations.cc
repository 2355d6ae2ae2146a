#include "recompute/select/activations.h"

#include <string>
#include <utility>

#include "core/schedule/simulate.h"

namespace lowtide {

Activations::Activations(const Graph& graph)
    : graph(graph),
      flow(graph),
      captured(captured_schedule(graph)),
      operations(find_operations(graph, flow)),
      operation_of(graph.nodes.size(), kNone) {
  stashed = held_storages(*this, captured);
  const Bindings sizes = complete_bindings(graph);
  const std::string device = planned_device(graph);
  for (const Value& value : graph.values) {
    captured_bytes.push_back(value.device == device ? value.bytes.evaluate_integer(sizes) : 0);
  }
  for (int o = 0; std::cmp_less(o, operations.size()); ++o) {
    for (const NodeId n : operations[o].nodes) operation_of[n] = o;
  }
}

std::vector<bool> held_storages(const Activations& activations, const Schedule& schedule) {
  std::vector<bool> held(activations.graph.values.size());
  std::vector<bool> made_in_backward(held.size());
  for (std::size_t at = schedule.backward_begin; at < schedule.runs.size(); ++at) {
    const NodeId n = schedule.runs[at];
    for (const ValueId storage : activations.flow.reads[n]) {
      if (!made_in_backward[storage]) held[storage] = true;
    }
    for (const ValueId storage : activations.flow.writes[n]) made_in_backward[storage] = true;
  }
  return held;
}

}  // namespace lowtide
