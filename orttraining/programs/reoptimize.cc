#include "orttraining/programs/reoptimize.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/actions/assign.h"
#include "core/actions/chunk/chunk_node.h"
#include "core/actions/replay.h"
#include "core/onnx/restore.h"
#include "recompute/budget/budget_planner.h"
#include "recompute/chunking/chunk_sizes.h"
#include "recompute/cost/cost_model.h"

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

// One way through the pipeline, at the saved sizes.
struct Attempt {
  Attempt(const Graph& graph, const PipelineOptions& options, const Decisions& decisions)
      : optimized(optimize(graph, options)),
        sizes(complete_bindings(optimized.graph, decisions.sizes)),
        usage(saved_usage(optimized.graph, decisions)),
        costs(costs_of(optimized.graph, decisions, sizes)),
        schedule(optimized.preferred),
        peak(
            simulate(optimized.graph, lower(optimized.graph, schedule), sizes, usage, costs.scratch)
                .peak) {}

  // Takes the fastest schedule that fits, or else the smallest.
  void fit(Bytes bytes) {
    if (peak <= bytes) return;
    BudgetPlanner search = planner();
    BudgetPlan plan = search.smallest();
    if (plan.peak <= bytes) plan = search.plan(bytes);
    schedule = std::move(plan.schedule);
    peak = plan.peak;
  }

  [[nodiscard]] BudgetPlanner planner() const {
    return {optimized.graph, sizes, usage, costs, optimized.demands};
  }

  Optimized optimized;
  Bindings sizes;
  Usage usage;
  CostTable costs;
  Schedule schedule;
  Bytes peak;
};

std::vector<std::vector<Record>> chunkings(const Attempt& whole) {
  const Optimized& optimized = whole.optimized;
  if (std::ranges::count(optimized.plain.nodes, ops::kChunked, &Node::op) > 0) return {};
  std::set<std::string> kept;
  for (std::size_t v = 0; v < optimized.demands.size(); ++v) {
    if (optimized.demands[v] == Demand::kKeep) kept.insert(optimized.graph.values[v].name);
  }
  return chunk_ladder(optimized.plain, find_wide_regions(optimized.plain, kept), whole.sizes);
}

// With as few chunks as fit.
Attempt fit_in_chunks(Attempt best, const Graph& graph, PipelineOptions options,
                      const Decisions& decisions, Bytes bytes) {
  const std::vector<bool> seeded = best.usage.seeded;
  const auto is_seeded = [&](const LazyOutputSpec& lazy) { return seeded[lazy.output]; };
  options.recompute.plan.schedule.reset();
  for (std::vector<Record>& chunks : chunkings(best)) {
    options.chunks = std::move(chunks);
    Attempt chunked(graph, options, decisions);
    if (std::ranges::any_of(lazy_outputs(chunked.optimized.graph), is_seeded)) continue;
    chunked.fit(bytes);
    if (chunked.peak < best.peak) best = std::move(chunked);
    if (best.peak <= bytes) break;
  }
  return best;
}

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
  const Limit limit = BudgetState(budget).limit(result.unoptimized_peak);

  std::erase_if(decisions.records, [&](const Record& record) {
    return record.action != kAssignAction || !options.placement.providers.empty();
  });
  Graph assigned = saved.graph;
  for (const SkippedRecord& skipped : replay(assigned, decisions.records)) {
    result.warnings.push_back(describe(skipped));
  }
  options.has_budget = budget.kind != MemoryBudget::Kind::kNone;
  Attempt best(assigned, options, decisions);
  best.fit(limit.bytes);
  if (best.peak > limit.bytes && !options.exact && !options.without.contains("chunk")) {
    best = fit_in_chunks(std::move(best), assigned, options, decisions, limit.bytes);
  }
  if (best.peak > limit.hard) best.planner().plan(limit.hard);  // It throws, with the cause.

  Optimized& optimized = best.optimized;
  result.predicted_peak = best.peak;
  result.table = plan_table(optimized.plain, optimized.unfused(best.schedule), best.sizes);
  std::ranges::move(optimized.warnings, std::back_inserter(result.warnings));
  std::ranges::move(optimized.records, std::back_inserter(decisions.records));
  set_schedule(decisions, optimized.graph, best.schedule);
  result.saved = std::move(saved);
  result.optimized = std::move(optimized.graph);
  return result;
}

}  // namespace lowtide
