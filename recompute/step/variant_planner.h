#pragma once

#include <memory>
#include <optional>

#include "recompute/budget/budget_planner.h"
#include "recompute/step/cost_source.h"
#include "recompute/step/planned_call.h"

namespace lowtide {

class DiskCache;

// The schedules of one variant for one request. Searches for several goals share their work.
class VariantPlanner {
 public:
  // `source` gives the link and is polled; it must outlive this. `disk` may be null.
  VariantPlanner(std::shared_ptr<const Variant> variant, const Request& request, CostTable costs,
                 CostSource& source, std::shared_ptr<const DiskCache> disk);

  [[nodiscard]] const Variant& variant() const { return *variant_; }
  // Of the user's own schedule, which no other beats.
  [[nodiscard]] double least_seconds() const;
  // Of eager's order.
  Bytes keeping_peak();

  // The user's own schedule, if it fits. With `is_dense` its arena is as small as can be found;
  // otherwise any that fits will do.
  std::optional<PlannedCall> preferred(Goal goal, bool is_dense);
  // A schedule that was found for another request, if it meets the goal here.
  std::optional<PlannedCall> reuse(const std::shared_ptr<const LoweredPlan>& plan, Goal goal);
  // The fastest that fits, leaving `spare` bytes of the goal unused where it can. Else the
  // smallest.
  PlannedCall search(Goal goal, Bytes spare = 0);
  // With the densest arena, so that its peak is a budget that gives this schedule.
  [[nodiscard]] PlannedCall densest(const PlannedCall& call) const;
  [[nodiscard]] double seconds_of(const LoweredPlan& plan) const;

 private:
  void connect_link();
  [[nodiscard]] PlannedCall evaluate(std::shared_ptr<const LoweredPlan> plan) const;
  [[nodiscard]] PlannedCall with_arena(PlannedCall call,
                                       std::shared_ptr<const ArenaPlan> arena) const;
  // The search for a layout ends once the peak is within `enough`.
  [[nodiscard]] PlannedCall laid_out(PlannedCall call, Goal goal, Bytes enough) const;

  std::shared_ptr<const Variant> variant_;
  const Graph& graph_;
  const std::vector<Demand>& demands_;
  Bindings sizes_;
  Usage usage_;
  Bytes built_;
  CostTable costs_;
  CostSource& source_;
  std::shared_ptr<const DiskCache> disk_;
  bool has_link_ = false;  // Measuring it takes time, so it waits until a schedule needs it.
  std::optional<PlannedCall> keeping_;
  std::optional<BudgetPlanner> search_;
};

}  // namespace lowtide
