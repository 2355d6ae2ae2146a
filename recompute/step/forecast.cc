#include "recompute/step/forecast.h"

#include <utility>

#include "core/ir/simplify.h"
#include "recompute/step/report.h"
#include "recompute/step/step_planner.h"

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

class PolledRoofline final : public CostSource {
 public:
  explicit PolledRoofline(std::function<void()> poll) : poll_(std::move(poll)) {}
  void poll() override {
    if (poll_) poll_();
  }

 private:
  std::function<void()> poll_;
};

}  // namespace

StepForecast forecast_eager(Graph captured) {
  remove_dead_nodes(captured);
  return forecast_schedule(captured, captured_schedule(captured));
}

std::vector<StepForecast> forecast_curve(Graph captured, const PipelineOptions& options, int points,
                                         const std::function<void()>& poll) {
  StepPlanner planner(std::move(captured), options);
  PolledRoofline source(poll);
  std::vector<StepForecast> curve;
  for (const PlannedCall& call : planner.curve(planner.plain_request(), points, source)) {
    curve.push_back({call.peak, call.seconds});
  }
  return curve;
}

PlanForecast forecast_plan(Graph captured, const PipelineOptions& options) {
  StepPlanner planner(std::move(captured), options);
  CostSource roofline;
  const PlannedCall call = planner.plan(planner.plain_request(), Goal(), roofline);
  StepReport report = describe(call, {});
  PlanForecast forecast{.step = {call.peak, call.seconds},
                        .table = std::move(report.table),
                        .warnings = call.variant->optimized.warnings};
  for (const RecomputedNode& node : report.recomputed)
    forecast.recomputed.emplace_back(node.module, node.op);
  return forecast;
}

}  // namespace lowtide
