#include "orttraining/forecast.h"

#include <utility>

#include "core/simplify.h"
#include "core/simulate.h"
#include "recompute/budget/budget_planner.h"
#include "recompute/cost_model.h"

namespace lowtide {
namespace {

StepForecast forecast_schedule(const Graph& graph, const Schedule& schedule) {
  const Bindings sizes = complete_bindings(graph);
  const CostTable costs = CostModel(graph).at(sizes);
  const Program program = lower(graph, schedule);
  const Usage usage = default_usage(graph);
  const BackwardSelection selection = select_backward(graph, program, usage.seeded);
  StepForecast step{.peak = simulate(graph, program, sizes, usage, costs.scratch).peak};
  for (std::size_t s = 0; s < program.steps.size(); ++s) {
    if (s < program.backward_begin || selection.runs[s]) {
      step.seconds += costs.seconds[program.steps[s].node];
    }
  }
  return step;
}

}  // namespace

StepForecast forecast_eager(Graph captured) {
  remove_dead_nodes(captured);
  return forecast_schedule(captured, captured_schedule(captured));
}

std::vector<StepForecast> forecast_curve(Graph captured, const PipelineOptions& options, int points,
                                         const std::function<void()>& poll) {
  const Optimized optimized = optimize(simplified(std::move(captured)), options);
  const Graph& graph = optimized.graph;
  const Bindings sizes = complete_bindings(graph);
  BudgetPlanner planner(graph, sizes, default_usage(graph), CostModel(graph).at(sizes),
                        optimized.demands, poll);
  std::vector<StepForecast> curve;
  for (const BudgetPlan& plan :
       points == 1 ? std::vector{planner.smallest()} : planner.curve(points)) {
    curve.push_back({plan.peak, plan.seconds});
  }
  return curve;
}

PlanForecast forecast_plan(Graph captured, const PipelineOptions& options) {
  const Optimized optimized = optimize(simplified(std::move(captured)), options);
  const Graph& plain = optimized.plain;
  const Schedule schedule = optimized.unfused(optimized.preferred);
  PlanForecast forecast{.step = forecast_schedule(optimized.graph, optimized.preferred),
                        .table = plan_table(plain, schedule, {}),
                        .warnings = optimized.warnings};
  std::vector<int> runs(plain.nodes.size());
  for (const NodeId node : schedule.runs) ++runs[node];
  for (NodeId n = 0; std::cmp_less(n, runs.size()); ++n) {
    if (runs[n] > 1) forecast.recomputed.emplace_back(plain.module_path(n), plain.nodes[n].op);
  }
  return forecast;
}

}  // namespace lowtide
