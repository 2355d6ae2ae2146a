#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "recompute/budget/budget_planner.h"
#include "recompute/budget/frontier.h"
#include "recompute/budget/graph_problem.h"
#include "recompute/offload/transfer_planner.h"

namespace lowtide::budget {

// What all the families of one planner share.
struct Step {
  const Graph& graph;
  const Program& captured;
  const Bindings& sizes;
  const Usage& usage;
  const CostTable& costs;
  const std::vector<Demand>& demands;
  const TransferPlanner& transfers;
  std::function<void()> poll;
};

// The schedules for one choice of the activations whose home is the host. No member depends on a
// budget, and each is the answer for all budgets from its own peak up to the next one's.
class Family {
 public:
  // What `step` refers to must outlive this.
  Family(Step step, Homes homes);
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;

  [[nodiscard]] const Homes& homes() const { return homes_; }
  [[nodiscard]] Bytes fixed_bytes() const { return problem_.problem().fixed; }

  // These three have the balanced timetable, with which few kernels wait.
  BudgetPlan fastest() { return balanced(frontier_.fastest()); }
  BudgetPlan smallest() { return balanced(frontier_.smallest()); }
  std::optional<BudgetPlan> fit(Bytes budget);
  // The fastest order or else the smallest, with whatever timetable suits the budget best.
  std::optional<BudgetPlan> fit_by_timing(Bytes budget, bool is_below_smallest);
  // The smallest order with each of its timetables.
  std::vector<BudgetPlan> squeezed();

 private:
  struct Order {
    Schedule schedule;
    double seconds = 0;
    std::vector<Timetable> ladder;

    [[nodiscard]] BudgetPlan with(const Timetable& timetable) const;
  };

  [[nodiscard]] Order order_of(const Sequence& sequence) const;
  [[nodiscard]] BudgetPlan balanced(const Solution& solution) const;

  Step step_;
  Homes homes_;
  GraphProblem problem_;
  Frontier frontier_;
  std::optional<Order> fastest_, smallest_;
};

}  // namespace lowtide::budget
