#include "orttraining/programs/reoptimize.h"

#include <algorithm>
#include <utility>

#include "core/actions/assign.h"
#include "core/actions/replay.h"
#include "core/onnx/restore.h"
#include "recompute/step/report.h"
#include "recompute/step/step_planner.h"
#include "recompute/step/variant_choice.h"

namespace lowtide {
namespace {

// The times and workspaces that were measured before the graph was saved.
class SavedCosts final : public CostSource {
 public:
  explicit SavedCosts(const Decisions& decisions) : decisions_(decisions) {}

  Measurements measure(const Variant& variant, const Bindings& /*sizes*/) override {
    Measurements known = known_costs(decisions_, variant.graph());
    const Bytes included = overhead(variant);
    for (auto& [node, cost] : known) cost.scratch -= included;
    return known;
  }
  Bytes overhead(const Variant& /*variant*/) override { return saved_overhead(decisions_); }

 private:
  const Decisions& decisions_;
};

}  // namespace

Reoptimized reoptimize(SavedGraph saved, PipelineOptions options, MemoryBudget budget) {
  Reoptimized result;
  Decisions& decisions = saved.decisions;
  saved.graph = simplified(std::move(saved.graph));
  const Restored captured = restore(
      saved.graph, {.sizes = decisions.sizes, .usage = decisions.usage, .costs = decisions.costs});
  result.unoptimized_peak = simulate(captured.graph, lower(captured.graph, captured.schedule),
                                     captured.sizes, captured.usage, captured.scratch)
                                .peak;
  BudgetState state(budget);
  state.note_unoptimized_peak(result.unoptimized_peak);
  const Limit limit = state.limit();

  std::erase_if(decisions.records, [&](const Record& record) {
    return record.action != kAssignAction || !options.placement.providers.empty();
  });
  Graph assigned = saved.graph;
  for (const SkippedRecord& skipped : replay(assigned, decisions.records)) {
    result.warnings.push_back(describe(skipped));
  }
  options.has_budget = budget.kind != MemoryBudget::Kind::kNone;
  StepPlanner planner(std::move(assigned), options);
  Request request = planner.plain_request(decisions.sizes);
  request.usage = saved_usage(planner.captured(), decisions);
  SavedCosts costs(decisions);
  const PlannedCall call = planner.plan(request, limit.goal, costs);
  // Without Python, nothing computes the gradient of a lazy output's rows.
  if (leaves_work_to_caller(*call.variant, request)) {
    options.without.emplace("chunk");
    return reoptimize(std::move(saved), std::move(options), budget);
  }
  if (call.peak > limit.hard) throw planner.refusal(limit.hard, call, request);

  const Optimized& optimized = call.variant->optimized;
  result.predicted_peak = call.peak;
  result.table = describe(call, decisions.sizes).table;
  std::ranges::copy(optimized.warnings, std::back_inserter(result.warnings));
  std::ranges::copy(optimized.records, std::back_inserter(decisions.records));
  set_schedule(decisions, optimized.graph, call.plan->schedule);
  result.saved = std::move(saved);
  result.optimized = optimized.graph;
  return result;
}

}  // namespace lowtide
