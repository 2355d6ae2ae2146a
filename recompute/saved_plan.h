#pragma once

#include "core/graph.h"
#include "core/schedule.h"
#include "recompute/plan.h"

namespace lowtide {

// A plan from which optimize_memory() makes exactly `schedule` for this graph, at any sizes.
// It has only rules where they are enough. Otherwise it also pins the schedule, and its rules are
// the nearest approximation, for other graphs. Throws GraphError if the schedule is invalid.
Plan plan_for(const Graph& graph, const Schedule& schedule);

}  // namespace lowtide
