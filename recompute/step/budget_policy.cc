#include "recompute/step/budget_policy.h"

#include <algorithm>
#include <utility>

namespace lowtide {

Limit BudgetPolicy::limit_for(const Request& request, CostSource& source) {
  if (budget_.kind() == MemoryBudget::Kind::kShare && !planner_.has_planned(request)) {
    budget_.note_unoptimized_peak(planner_.unoptimized(request).peak);
    planner_.measure_whole(request, budget_.limit().goal, source);
    budget_.note_unoptimized_peak(planner_.unoptimized(request).peak);
  }
  return budget_.limit();
}

PlannedCall BudgetPolicy::plan(const Request& request, Limit limit, bool is_usage_known,
                               CostSource& source) {
  if (!is_usage_known && !limit.goal.is_smallest()) {
    Request cautious = request;
    cautious.usage.held.assign(cautious.usage.held.size(), true);
    PlannedCall call = planner_.plan(cautious, limit.goal, source);
    if (limit.goal.is_met_by(call.peak)) return call;
  }
  PlannedCall call = planner_.plan(request, limit.goal, source);
  if (call.peak > limit.hard && !is_usage_known && may_fit_unmeasured(call, request, limit.hard)) {
    warnings_.emplace_back(
        "the first step may exceed its budget: that depends on the backward of an "
        "autograd.Function, which only a step can measure");
    return call;
  }
  if (call.peak > limit.hard) {
    require_floor(request, limit, source);
    call = planner_.plan(request, limit.goal, source);  // The costs may be more exact by now.
  }
  if (call.peak > limit.hard) {
    if (!is_usage_known) return call;  // What the caller takes is only a guess so far.
    // Under a limit on all of the model's memory, weights can make way.
    if (limit.hard < budget_.own_limit().hard) throw planner_.refusal(limit.hard, call, request);
    warn_once(limit,
              concat("the outputs that are held, and what is computed from them, take a step to ",
                     size_text(call.peak), ", which is more than its budget"));
  } else if (budget_.kind() == MemoryBudget::Kind::kAuto &&
             !budget_.limit().goal.is_met_by(call.peak)) {
    warn_once(limit,
              concat("even the smallest schedule may not fit the memory that is free: it takes ",
                     size_text(call.peak), ", and ", size_text(budget_.limit().goal.allowance()),
                     " are safe to use"));
  }
  return call;
}

Request BudgetPolicy::with_plain_usage(const Request& request) const {
  Request plain = planner_.plain_request(request.sizes);
  plain.usage.stepping = request.usage.stepping;
  plain.usage.streamed = request.usage.streamed;
  plain.usage.is_capped = request.usage.is_capped;
  plain.workspace = request.workspace;
  return plain;
}

// The minimum is that of a step with new gradients and no output held but the loss, so that it
// serves every step. What a caller holds beyond that is reported, and does not end the run.
void BudgetPolicy::require_floor(const Request& request, Limit limit, CostSource& source) {
  const Request plain = with_plain_usage(request);
  if (planner_.plan(plain, limit.goal, source).peak <= limit.hard) return;
  const PlannedCall smallest = planner_.plan_afresh(plain, limit.goal, source);
  if (smallest.peak > limit.hard) throw planner_.refusal(limit.hard, smallest, plain);
}

// Capture takes a Function's backward to need twice the workspace of its forward. Where that alone
// breaks the budget, the smallest schedule gets its chance.
bool BudgetPolicy::may_fit_unmeasured(const PlannedCall& call, const Request& request,
                                      Bytes hard) const {
  const Graph& graph = call.graph();
  if (std::ranges::count(graph.nodes, ops::kPythonBackward, &Node::op) == 0) return false;
  const Bindings sizes = complete_bindings(graph, request.sizes);
  const Usage usage = call.variant->usage_for(with_plain_usage(request).usage);
  std::vector<Bytes> scratch = planner_.costs(*call.variant, sizes).scratch;
  const auto peak = [&] { return simulate(graph, call.plan->program, sizes, usage, scratch).peak; };
  if (peak() <= hard) return false;
  for (std::size_t n = 0; n < graph.nodes.size(); ++n) {
    if (graph.nodes[n].op == ops::kPythonBackward) scratch[n] /= 2;
  }
  return peak() <= hard;
}

// Once for each limit, since with varying sizes every call has another peak.
void BudgetPolicy::warn_once(Limit limit, std::string warning) {
  if (std::exchange(warned_, limit) != limit) warnings_.push_back(std::move(warning));
}

}  // namespace lowtide
