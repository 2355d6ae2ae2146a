#pragma once

#include <string>
#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/schedule.h"
#include "recompute/plans/plan.h"
#include "recompute/select/constraints.h"

namespace lowtide {

struct RecomputeOptions {
  Plan plan;
  // 0: as the plan says. 1: layerwise. 2: layerwise with compromise. A level replaces a plan in
  // ONNX Runtime's form; a plan's rules amend it.
  int level = 0;
};

struct RecomputeResult {
  Schedule schedule;
  std::vector<std::string> warnings;  // Each part of the plan that could not be followed.
  std::vector<Demand> demands;  // By value: what binds a budget planner. Empty if nothing does.
};

// Recomputes exactly what `options` asks for. The graph is left as it is, so any pass that changes
// it must come earlier. Throws PlanError for a level
// out of range, or for a plan whose explicit schedule is invalid for the graph that it names.
RecomputeResult optimize_memory(const Graph& graph, const RecomputeOptions& options);

}  // namespace lowtide
