#include "orttraining/programs/reoptimize.h"

#include <algorithm>
#include <utility>

#include "core/actions/assign.h"
#include "core/onnx/restore.h"
#include "core/replay.h"
#include "recompute/budget/budget_planner.h"
#include "recompute/cost_model.h"

namespace lowtide {
namespace {

CostTable costs_of(const Graph& graph, const Decisions& decisions, const Bindings& sizes) {
  CostModel model(graph);
  if (Measurements known = known_costs(decisions, graph); !known.empty()) {
    model.add(sizes, std::move(known));
  }
  CostTable costs = model.at(sizes);
  costs.scratch = saved_scratch(graph, decisions, sizes);
  return costs;
}

Schedule fitting(const Optimized& optimized, const Bindings& sizes, const Usage& usage,
                 const CostTable& costs, Limit limit) {
  const Graph& graph = optimized.graph;
  const Program preferred = lower(graph, optimized.preferred);
  if (simulate(graph, preferred, sizes, usage, costs.scratch).peak <= limit.bytes) {
    return optimized.preferred;
  }
  BudgetPlanner planner(graph, sizes, usage, costs, optimized.demands);
  return (limit.bytes > 0 ? planner.plan(limit.bytes) : planner.smallest()).schedule;
}

}  // namespace

Reoptimized reoptimize(SavedGraph saved, PipelineOptions options, MemoryBudget budget) {
  Reoptimized result;
  Decisions& decisions = saved.decisions;
  saved.graph = simplified(std::move(saved.graph));
  std::erase_if(decisions.records, [&](const Record& record) {
    return record.action != kAssignAction || !options.placement.providers.empty();
  });
  Graph assigned = saved.graph;
  for (const SkippedRecord& skipped : replay(assigned, decisions.records)) {
    result.warnings.push_back(describe(skipped));
  }

  options.has_budget = budget.kind != MemoryBudget::Kind::kNone;
  Optimized optimized = optimize(std::move(assigned), options);
  const Graph& graph = optimized.graph;
  const Bindings sizes = complete_bindings(graph, decisions.sizes);
  const Usage usage = saved_usage(graph, decisions);
  const CostTable costs = costs_of(graph, decisions, sizes);
  const auto peak_of = [&](const Schedule& schedule) {
    return simulate(graph, lower(graph, schedule), sizes, usage, costs.scratch).peak;
  };
  result.unoptimized_peak = peak_of(captured_schedule(graph));
  const Limit limit = BudgetState(budget).limit(result.unoptimized_peak);
  const Schedule schedule = fitting(optimized, sizes, usage, costs, limit);
  result.predicted_peak = peak_of(schedule);
  result.table = plan_table(optimized.plain, optimized.unfused(schedule), sizes);

  std::ranges::move(optimized.warnings, std::back_inserter(result.warnings));
  std::ranges::move(optimized.records, std::back_inserter(decisions.records));
  set_schedule(decisions, graph, schedule);
  result.saved = std::move(saved);
  result.optimized = std::move(optimized.graph);
  return result;
}

}  // namespace lowtide
