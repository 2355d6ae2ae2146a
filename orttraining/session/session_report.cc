// What a session says about its latest call.
#include <utility>

#include "core/onnx/saved_graph.h"
#include "orttraining/session/session.h"

namespace lowtide {

std::vector<std::string> Session::unchunked(const CallRecord& record) const {
  const std::scoped_lock lock(mutex_);
  return planner_.unchunked(record.call, record.request.sizes);
}

Request Session::as_used(const CallRecord& record) const {
  Request request = usage_.request(record.request.sizes, record.request.usage.accumulating);
  request.usage.streamed = record.request.usage.streamed;
  request.usage.is_capped = record.request.usage.is_capped;
  request.workspace = record.request.workspace;
  return request;
}

StepReport Session::report() const {
  const std::scoped_lock lock(mutex_);
  const auto& [request, limit, call, is_resized] = latest_;
  StepReport report = call.plan ? describe(call, request.sizes) : StepReport();
  const Request used = as_used(latest_);
  report.streamed = streamed_weights(planner_.captured(), used.usage);
  report.unoptimized_peak = planner_.unoptimized(used).peak;
  if (budget_->kind() != MemoryBudget::Kind::kNone)
    report.budget = limit.goal.is_smallest() ? call.peak : latest_goal_.allowance();
  if (call.plan) {
    report.predicted_peak = peak_as_used(planner_, call, used);
    report.unchunked = planner_.unchunked(call, request.sizes);
    report.predicted_seconds = seconds_as_used(planner_, call, used);
  }
  return report;
}

std::vector<std::tuple<Bytes, double, Bytes>> Session::curve(int points) {
  const std::scoped_lock lock(mutex_);
  // Each point must also serve as the budget of a first step.
  const Request used = as_used(latest_);
  Request request = planner_.plain_request(used.sizes);
  request.workspace = used.workspace;
  request.usage.stepping = used.usage.stepping;
  request.usage.streamed = used.usage.streamed;
  request.usage.is_capped = used.usage.is_capped;
  request.usage.between = used.usage.between;
  request.usage.copies = used.usage.copies;
  request.usage.beside = used.usage.beside;
  for (std::size_t k = 0; k < request.usage.held.size(); ++k) {
    request.usage.held[k] = request.usage.held[k] || used.usage.held[k];
    request.usage.seeded[k] = request.usage.seeded[k] || used.usage.seeded[k];
  }
  const std::vector<c10::IValue> no_inputs;
  MeasuredCosts costs(runtime_, no_inputs, budget_->kind() != MemoryBudget::Kind::kNone);
  std::vector<std::tuple<Bytes, double, Bytes>> found;
  for (const PlannedCall& call : planner_.curve(request, points, costs))
    found.emplace_back(call.peak, call.seconds, streamed_bytes(call, request.sizes));
  return found;
}

Plan Session::plan() const {
  const std::scoped_lock lock(mutex_);
  const PlannedCall& call = latest_.call;
  if (!call.plan) throw Error("there is no plan: none fitted the latest call");
  Plan plan = call.variant->optimized.plan_for(call.plan->schedule);
  plan.streamed = streamed_weights(planner_.captured(), latest_.request.usage);
  return plan;
}

void Session::plan_unless_planned() {
  const std::scoped_lock lock(mutex_);
  if (latest_.call.plan) return;
  const std::vector<c10::IValue> no_inputs;
  MeasuredCosts costs(runtime_, no_inputs, /*may_use_arena=*/false);
  latest_.limit = policy_.limit_for(latest_.request, costs);
  latest_.call = planner_.plan(latest_.request, latest_.limit.goal, costs);
}

SavedGraph Session::saved() const {
  const std::scoped_lock lock(mutex_);
  const PlannedCall& call = latest_.call;
  const Bindings sizes = complete_bindings(call.graph(), latest_.request.sizes);
  Decisions decisions{
      .records = call.variant->optimized.records, .sizes = sizes, .usage = as_used(latest_).usage};
  const CostTable costs = planner_.costs(*call.variant, sizes);
  set_costs(decisions, call.graph(), costs.seconds, costs.scratch);
  if (call.plan)
    set_schedule(decisions, call.graph(), without_streaming(call.graph(), call.plan->schedule));
  return {planner_.captured(), std::move(decisions)};
}

std::shared_ptr<const Variant> Session::variant() const {
  const std::scoped_lock lock(mutex_);
  return latest_.call.variant;
}

NodeStatistics Session::node_statistics() const {
  const std::scoped_lock lock(mutex_);
  const PlannedCall& call = latest_.call;
  const Bindings sizes = complete_bindings(call.graph(), latest_.request.sizes);
  return collect_statistics(planner_.captured(), sizes, call.graph(),
                            planner_.costs(*call.variant, sizes).scratch);
}

}  // namespace lowtide
