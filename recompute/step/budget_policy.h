#pragma once

#include <optional>
#include <string>
#include <vector>

#include "recompute/step/memory_budget.h"
#include "recompute/step/step_planner.h"

namespace lowtide {

// Holds the calls of a graph that is a whole step to a wrapper's budget: it says which are refused,
// and which go on with a warning. docs/budgets.md has the rules.
class BudgetPolicy {
 public:
  // All three must outlive it. It appends to `warnings`.
  BudgetPolicy(StepPlanner& planner, BudgetState& budget, std::vector<std::string>& warnings)
      : planner_(planner), budget_(budget), warnings_(warnings) {}

  // A share depends on the unoptimized peak, for which ops may have to be measured.
  Limit limit_for(const Request& request, CostSource& source);
  // Before the first backward, `is_usage_known` is false. Throws BudgetError.
  PlannedCall plan(const Request& request, Limit limit, bool is_usage_known, CostSource& source);

 private:
  [[nodiscard]] Request with_plain_usage(const Request& request) const;
  void require_floor(const Request& request, Limit limit, CostSource& source);
  [[nodiscard]] bool may_fit_unmeasured(const PlannedCall& call, const Request& request,
                                        Bytes hard) const;
  void warn_once(Limit limit, std::string warning);

  StepPlanner& planner_;
  BudgetState& budget_;
  std::vector<std::string>& warnings_;
  std::optional<Limit> warned_;
};

}  // namespace lowtide
