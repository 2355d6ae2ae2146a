#include "recompute/budget/family.h"

#include <utility>

namespace lowtide::budget {

Family::Family(Step step, Homes homes)
    : step_(std::move(step)),
      homes_(std::move(homes)),
      problem_(step_.graph, step_.captured, step_.sizes, step_.usage, step_.costs, step_.demands,
               homes_),
      frontier_(
          problem_.problem(),
          [this](const Sequence& sequence) {
            if (step_.poll) step_.poll();
            const Order order = order_of(sequence);
            const Timetable& timetable = Timetable::balanced(order.ladder);
            return Frontier::Measured{timetable.peak(), timetable.seconds()};
          },
          step_.poll) {}

BudgetPlan Family::Order::with(const Timetable& timetable) const {
  BudgetPlan plan{schedule, timetable.peak(), seconds + timetable.seconds()};
  plan.schedule.transfers = timetable.transfers();
  return plan;
}

Family::Order Family::order_of(const Sequence& sequence) const {
  Order order{problem_.schedule(sequence), frontier_.seconds_of(sequence)};
  order.ladder = step_.transfers.ladder(order.schedule, homes_);
  return order;
}

BudgetPlan Family::balanced(const Solution& solution) const {
  const Order order = order_of(solution.sequence);
  return order.with(Timetable::balanced(order.ladder));
}

std::optional<BudgetPlan> Family::fit(Bytes budget) {
  const Solution* solution = frontier_.fit(budget);
  return solution != nullptr ? std::optional(balanced(*solution)) : std::nullopt;
}

std::optional<BudgetPlan> Family::fit_by_timing(Bytes budget, bool is_below_smallest) {
  std::optional<BudgetPlan> best;
  const auto offer = [&](const Order& order, const Timetable& timetable) {
    if (!best || order.seconds + timetable.seconds() < best->seconds) best = order.with(timetable);
  };
  if (!fastest_) fastest_ = order_of(frontier_.fastest().sequence);
  for (const Timetable& rung : fastest_->ladder) {
    if (rung.peak() <= budget) offer(*fastest_, rung.thinned(budget));
  }
  if (!is_below_smallest) return best;
  for (BudgetPlan& plan : squeezed()) {
    if (plan.peak <= budget && (!best || plan.seconds < best->seconds)) best = std::move(plan);
  }
  return best;
}

std::vector<BudgetPlan> Family::squeezed() {
  if (!smallest_) smallest_ = order_of(frontier_.smallest().sequence);
  std::vector<BudgetPlan> plans;
  plans.reserve(smallest_->ladder.size());
  for (const Timetable& rung : smallest_->ladder) plans.push_back(smallest_->with(rung));
  return plans;
}

}  // namespace lowtide::budget
