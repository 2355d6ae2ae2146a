#include "recompute/step/variant_choice.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lowtide {
namespace {

// Timings are noisy, so chunks must gain this much over the whole graph, and each smaller size the
// second factor more. Together they stay below the 2% by which a larger budget may be slower.
constexpr double kChunkingGain = 1.01;
constexpr double kSmallerChunksGain = 1.003;

Bytes largest_step_of(const Variant& variant, const Request& request) {
  return variant.largest_step(complete_bindings(variant.graph(), request.sizes), request.usage);
}

std::optional<PlannedCall> fastest_variant(const Candidates& candidates, const Request& request,
                                           Goal goal, Bytes spare) {
  std::optional<PlannedCall> best;
  std::size_t best_index = 0;
  double best_rank = HUGE_VAL;
  double previous = 0;  // The rank that the one before would have with nothing recomputed.
  for (std::size_t i = 0; i < candidates.count; ++i) {
    // Time first falls and then rises as chunks shrink, so one that has lost ends the hope.
    const bool may_gain = i <= candidates.large_heads && (!best || best_index + 1 == i);
    const double least = may_gain ? 0 : previous * kSmallerChunksGain;
    if (best_rank <= least) break;
    const Variant& variant = candidates.variant(i);
    const Bytes room = std::min(goal.allowance(), request.room) - request.workspace;
    if (largest_step_of(variant, request) > room) continue;  // Even measuring it would not fit.
    if (best && best_index == 0 && leaves_work_to_caller(variant, request)) break;

    VariantPlanner& planner = candidates.planner(i);
    const double own = planner.least_seconds();
    const double bias = i == 0 ? 1 : kChunkingGain * std::pow(kSmallerChunksGain, i - 1);
    previous = std::max(least, own * bias);
    if (best_rank <= previous) break;
    std::optional<PlannedCall> call = planner.preferred(goal, /*is_dense=*/spare == 0);
    if (!call) call = planner.search(goal, spare);
    const double rank = previous - own + call->seconds;
    if (!goal.is_met_by(call->peak) || rank >= best_rank) continue;
    best = std::move(call);
    best_index = i;
    best_rank = rank;
    // The user's own schedule fits, and it names the nodes of this variant.
    const bool is_asked = variant.optimized.is_saved || variant.preferred != variant.keeping;
    if (i == 0 && is_asked && best->plan == variant.preferred) break;
  }
  return best;
}

// Built outputs do not count here: only while an output is lazy can it show that it is no longer
// built.
PlannedCall smallest_variant(const Candidates& candidates, const Request& request) {
  PlannedCall best;
  Bytes best_peak = kUnlimitedBytes;
  for (std::size_t i = candidates.count; i-- > 0;) {
    const Bytes room = best.variant ? std::min(best_peak, request.room) : kUnlimitedBytes;
    if (largest_step_of(candidates.variant(i), request) > room) continue;
    PlannedCall call = candidates.planner(i).search(Goal::smallest());
    // Where the caller sets the peak, larger chunks only seem free: its own loops use them too.
    const bool loses_ties = request.usage.between > 0 && !call.variant->lazy.empty();
    if (call.peak - call.built > best_peak - (loses_ties ? 1 : 0)) continue;
    best_peak = call.peak - call.built;
    best = std::move(call);
  }
  return best;
}

}  // namespace

bool leaves_work_to_caller(const Variant& variant, const Request& request) {
  return std::ranges::any_of(variant.lazy, [&](const LazyOutputSpec& spec) {
    return request.usage.seeded[spec.output] || request.built[spec.output];
  });
}

PlannedCall choose_variant(const Candidates& candidates, const Request& request, Goal goal,
                           Bytes spare) {
  std::optional<PlannedCall> call;
  if (!goal.is_smallest()) call = fastest_variant(candidates, request, goal, spare);
  return call ? *std::move(call) : smallest_variant(candidates, request);
}

}  // namespace lowtide
