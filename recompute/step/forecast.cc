#include "recompute/step/forecast.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "core/actions/chunk/chunk_node.h"
#include "core/ir/simplify.h"
#include "core/schedule/simulate.h"
#include "recompute/budget/budget_planner.h"
#include "recompute/chunking/chunk_sizes.h"
#include "recompute/cost/cost_model.h"
#include "recompute/step/memory_budget.h"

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

// The graph chunked in one way, or not at all.
class Rung {
 public:
  Rung(const Graph& captured, const PipelineOptions& options, const std::function<void()>& poll)
      : optimized_(optimize(captured, options)),
        sizes_(complete_bindings(optimized_.graph)),
        planner_(optimized_.graph, sizes_,
                 chunked_usage(optimized_.graph, lazy_outputs(optimized_.graph),
                               default_usage(captured)),
                 CostModel(optimized_.graph).at(sizes_), optimized_.demands, poll) {}

  [[nodiscard]] const Graph& plain() const { return optimized_.plain; }
  StepForecast smallest() {
    if (!smallest_) smallest_ = summary(planner_.smallest());
    return *smallest_;
  }
  StepForecast within(Bytes budget) { return summary(planner_.plan(budget)); }

 private:
  static StepForecast summary(const BudgetPlan& plan) { return {plan.peak, plan.seconds}; }

  Optimized optimized_;
  Bindings sizes_;
  BudgetPlanner planner_;  // It refers to the graph, so a rung never moves.
  std::optional<StepForecast> smallest_;
};

// The whole graph, and then ever smaller chunks. A rung is made when it is first needed.
class Ladder {
 public:
  Ladder(Graph captured, PipelineOptions options, std::function<void()> poll)
      : captured_(std::move(captured)), options_(std::move(options)), poll_(std::move(poll)) {
    if (options_.exact) return;
    const Graph& plain = rung(0).plain();
    std::ranges::move(chunk_ladder(plain, find_wide_regions(plain), complete_bindings(plain)),
                      std::back_inserter(chunks_));
  }

  StepForecast smallest() {
    std::size_t r = chunks_.size() - 1;
    while (r > 0 && rung(r - 1).smallest().peak <= rung(r).smallest().peak) --r;
    return rung(r).smallest();
  }

  // The fastest among the first rungs that can meet `budget`, which one of them must.
  StepForecast within(Bytes budget) {
    std::vector<StepForecast> found;
    for (std::size_t r = 0; r < chunks_.size() && found.size() < kRungsCompared; ++r) {
      if (rung(r).smallest().peak <= budget) found.push_back(rung(r).within(budget));
    }
    return std::ranges::min(found, {}, &StepForecast::seconds);
  }

  StepForecast unlimited() { return rung(0).within(Limit::kUnlimited); }

 private:
  static constexpr std::size_t kRungsCompared = 2;

  Rung& rung(std::size_t index) {
    rungs_.resize(chunks_.size());
    if (!rungs_[index]) {
      options_.chunks = chunks_[index];
      rungs_[index] = std::make_unique<Rung>(captured_, options_, poll_);
    }
    return *rungs_[index];
  }

  Graph captured_;
  PipelineOptions options_;
  std::function<void()> poll_;
  std::vector<std::vector<Record>> chunks_ = std::vector<std::vector<Record>>(1);
  std::vector<std::unique_ptr<Rung>> rungs_;
};

}  // namespace

StepForecast forecast_eager(Graph captured) {
  remove_dead_nodes(captured);
  return forecast_schedule(captured, captured_schedule(captured));
}

std::vector<StepForecast> forecast_curve(Graph captured, const PipelineOptions& options, int points,
                                         const std::function<void()>& poll) {
  Ladder ladder(simplified(std::move(captured)), options, poll);
  std::vector curve{ladder.smallest()};
  if (points == 1) return curve;
  const Bytes lowest = curve.front().peak;
  const StepForecast top = ladder.unlimited();
  for (int point = 1; point < points && top.peak > lowest; ++point) {
    const StepForecast step = ladder.within(lowest + ((top.peak - lowest) * point / (points - 1)));
    if (step.peak > curve.back().peak && step.seconds < curve.back().seconds) curve.push_back(step);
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
