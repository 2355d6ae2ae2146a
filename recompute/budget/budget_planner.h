#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/ir/graph.h"
#include "core/memory/arena_plan.h"
#include "core/schedule/schedule.h"
#include "core/schedule/simulate.h"
#include "recompute/cost/cost_table.h"
#include "recompute/select/constraints.h"

namespace lowtide {

// No schedule fits the budget. The message names the tensors that set the floor.
class BudgetError : public Error {
 public:
  BudgetError(const std::string& message, Bytes minimum_bytes)
      : Error(message), minimum_bytes_(minimum_bytes) {}

  // The smallest budget that works.
  [[nodiscard]] Bytes minimum_bytes() const { return minimum_bytes_; }

 private:
  Bytes minimum_bytes_;
};

struct BudgetPlan {
  Schedule schedule;
  Bytes peak = 0;      // As simulate() gives it, or else `arena`.
  double seconds = 0;  // Of the runs that the usage calls for and of transfers, by the cost table.
  std::shared_ptr<const ArenaPlan> arena;  // Null unless the cost table asks for one.
};

// Finds fast schedules under a limit on step memory; docs/planner.md has the method.
// A plan depends on the constructor's arguments and the budget alone, not on earlier calls.
// A lower budget never gives a higher peak or a shorter time. Where there is an arena, that holds
// only to within what its layouts waste.
class BudgetPlanner {
 public:
  // `graph` must outlive the planner, and `sizes` must bind all of its symbols. `demands` is by
  // value; empty leaves all free. `poll` is called every few milliseconds of search. It may throw,
  // which leaves the planner usable.
  BudgetPlanner(const Graph& graph, Bindings sizes, Usage usage, CostTable costs,
                std::vector<Demand> demands = {}, std::function<void()> poll = {});
  BudgetPlanner(BudgetPlanner&&) noexcept;
  BudgetPlanner& operator=(BudgetPlanner&&) noexcept;
  ~BudgetPlanner();

  // The fastest schedule found that fits. If the captured order does, there is no search.
  // Throws BudgetError exactly when the budget is below smallest().peak.
  BudgetPlan plan(Bytes budget);

  // The lowest peak that is worth its time, by the limits in recompute/budget/problem.h.
  BudgetPlan smallest();

  // Plans for `points` evenly spaced budgets, from smallest() up to one that recomputes only what
  // the demands ask for. Peak rises and time falls strictly, so there may be fewer than `points`.
  std::vector<BudgetPlan> curve(int points);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace lowtide
