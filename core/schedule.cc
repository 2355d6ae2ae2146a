#include "core/schedule.h"

#include <utility>

#include "core/dataflow.h"
#include "core/error.h"
#include "core/op_traits.h"

namespace lowtide {

Schedule captured_schedule(const Graph& graph) {
  Schedule schedule;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (graph.is_view(n)) continue;
    schedule.runs.push_back(n);
    if (graph.nodes[n].phase == Phase::kForward) schedule.backward_begin = schedule.runs.size();
  }
  return schedule;
}

bool keeps_its_order(const Node& node) {
  return node.random || node.effect || is_collective(node.op) || node.op == ops::kExpect ||
         hands_over(node) || node.op == ops::kPythonBackward;
}

void verify(const Graph& graph, const Schedule& schedule) {
  if (schedule.backward_begin > schedule.runs.size()) {
    throw GraphError("the schedule's backward begins past its end");
  }
  const Dataflow flow(graph);
  std::vector<bool> ran(graph.nodes.size());
  NodeId last_ordered = kNone;
  const auto require = [&](bool condition, NodeId n, const char* fault) {
    if (!condition) throw GraphError(concat("in the schedule, ", graph.describe(n), " ", fault));
  };
  for (std::size_t at = 0; at < schedule.runs.size(); ++at) {
    const NodeId n = schedule.runs[at];
    if (n < 0 || std::cmp_greater_equal(n, graph.nodes.size())) {
      throw GraphError(concat("the schedule names node ", n, ", which does not exist"));
    }
    const Node& node = graph.nodes[n];
    require(!graph.is_view(n), n, "is a view");
    if (ran[n]) {
      require(flow.repeatable[n], n, "cannot be recomputed");
      continue;
    }
    require((node.phase == Phase::kForward) == (at < schedule.backward_begin), n,
            "first runs outside its phase");
    for (const ValueId storage : flow.reads[n]) {
      require(graph.is_input(storage) || ran[graph.values[storage].producer], n,
              "runs before one of its arguments");
    }
    for (const NodeId binder : flow.after[n])
      require(ran[binder], n, "runs before its size is known");
    if (keeps_its_order(node)) {
      require(n > last_ordered, n, "runs out of its captured order");
      last_ordered = n;
    }
    ran[n] = true;
  }
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    require(ran[n] || graph.is_view(n), n, "never runs");
  }
}

}  // namespace lowtide
