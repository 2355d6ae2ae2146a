#include "recompute/select/memory_optimizer.h"

#include <utility>

#include "core/schedule/program.h"
#include "core/schedule/simulate.h"
#include "recompute/plans/pinned_schedule.h"
#include "recompute/select/activations.h"
#include "recompute/select/candidates.h"
#include "recompute/select/constraints.h"
#include "recompute/select/scheduler.h"

namespace lowtide {
namespace {

// The plan as it stands once the level and the graph have had their say.
Plan effective_plan(const Activations& activations, const RecomputeOptions& options) {
  Plan plan = options.plan;
  const auto warn = [&](const auto&... parts) {
    plan.warnings.push_back(concat(plan.source, ": ", parts...));
  };
  if (options.level != 0) {
    if (!plan.clusters.empty()) {
      warn("ignored at memory_opt_level ", options.level,
           ", as in ONNX Runtime; use level 0 to apply its ids, or rules to amend the level");
    }
    if (plan.schedule) {
      warn("its \"schedule\" is ignored at memory_opt_level ", options.level);
    }
    plan.clusters.clear();
    plan.schedule.reset();
    plan.layerwise = options.level;
  }
  if (plan.schedule && plan.schedule->fingerprint != fingerprint(activations)) {
    warn(
        "its \"schedule\" was saved for a different graph, so its rules apply instead; memory "
        "and time may differ from the saved run");
    plan.schedule.reset();
  }
  return plan;
}

Bytes peak_bytes(const Graph& graph, const Schedule& schedule) {
  return simulate(graph, lower(graph, schedule), complete_bindings(graph), default_usage(graph))
      .peak;
}

RecomputeResult follow(const Activations& activations, const std::vector<Candidate>& candidates,
                       const Plan& plan) {
  if (plan.schedule) return {.schedule = unpin(activations, plan), .warnings = plan.warnings};
  const Constraints constraints = resolve_constraints(activations, candidates, plan);
  RecomputeResult result{.schedule = schedule_recomputation(activations, constraints.demands),
                         .warnings = plan.warnings,
                         .demands = constraints.demands};
  result.warnings.insert(result.warnings.end(), constraints.warnings.begin(),
                         constraints.warnings.end());
  return result;
}

}  // namespace

RecomputeResult optimize_memory(const Graph& graph, const RecomputeOptions& options) {
  if (options.level < 0 || options.level > kMaxLevel) {
    throw PlanError("memory_opt_level", 0, 0, concat("must be 0, 1 or 2, not ", options.level));
  }
  const Activations activations(graph);
  const std::vector<Candidate> candidates = find_candidates(activations);
  Plan plan = effective_plan(activations, options);
  RecomputeResult result = follow(activations, candidates, plan);

  // While a compromise is rebuilt, both the narrow and the wide tensor are live. That can raise the
  // peak, and then level 2 does without.
  if (plan.layerwise == 2 && !plan.schedule) {
    plan.layerwise = 1;
    Schedule plain = follow(activations, candidates, plan).schedule;
    if (plain != result.schedule && peak_bytes(graph, plain) < peak_bytes(graph, result.schedule)) {
      result.schedule = std::move(plain);
    }
  }
  return result;
}

}  // namespace lowtide
