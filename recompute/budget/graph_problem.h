#pragma once

#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/program.h"
#include "core/schedule/schedule.h"
#include "core/schedule/simulate.h"
#include "recompute/budget/problem.h"
#include "recompute/cost/cost_table.h"
#include "recompute/offload/gaps.h"
#include "recompute/select/constraints.h"

namespace lowtide::budget {

// A graph's step as a problem, and the way back to schedules. Its peaks are those of simulate(),
// but for three estimates: the snapshots of small outputs, what repeats spare for unseeded ones,
// and how long a stepped weight's gradient waits. A storage whose home is the host counts only
// while a task uses it, so the memory of copies that are under way is missing too.
class GraphProblem {
 public:
  // `graph` must outlive this. `captured` is its captured schedule, lowered.
  GraphProblem(const Graph& graph, const Program& captured, const Bindings& sizes,
               const Usage& usage, const CostTable& costs, const std::vector<Demand>& demands,
               const Homes& homes = {});

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] Schedule schedule(const Sequence& sequence) const;

 private:
  class Builder;

  const Graph& graph_;
  Problem problem_;
  std::vector<NodeId> nodes_;    // By task; kNone for a marker.
  std::vector<TaskId> writers_;  // By buffer.
  // By task that this usage skips: the storages that it would read, and that must be recomputed.
  std::vector<std::vector<BufferId>> unread_;
};

// By node: it runs in the captured schedule, under this usage.
std::vector<bool> running_nodes(const Graph& graph, const Program& captured,
                                const BackwardSelection& selection);

}  // namespace lowtide::budget
