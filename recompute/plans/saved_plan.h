#pragma once

#include "core/ir/graph.h"
#include "core/schedule/schedule.h"
#include "recompute/plans/plan.h"

namespace lowtide {

// A plan from which optimize_memory() makes exactly `schedule` for this graph, at any sizes.
// It has only rules where they are enough. Otherwise it also pins the schedule, and its rules are
// the nearest approximation, for other graphs. Throws GraphError if the schedule is invalid.
Plan plan_for(const Graph& graph, const Schedule& schedule);

// For a graph that `records` have changed. The plan holds them and the schedule. Its rules speak of
// `plain`, the graph before fusion, of which `plain_schedule` has the same runs.
Plan plan_for(const Graph& graph, const Schedule& schedule, std::vector<Record> records,
              const Graph& plain, const Schedule& plain_schedule);

}  // namespace lowtide
