#include "recompute/step/variant_planner.h"

#include <algorithm>
#include <utility>

#include "recompute/offload/transfer_planner.h"
#include "recompute/step/stored_results.h"

namespace lowtide {
namespace {

// The smallest schedule has no limit to end the search for its layout, so gaps of this fraction do.
constexpr Bytes kToleratedGaps = 20;

}  // namespace

VariantPlanner::VariantPlanner(std::shared_ptr<const Variant> variant, const Request& request,
                               CostTable costs, CostSource& source,
                               std::shared_ptr<const DiskCache> disk)
    : variant_(std::move(variant)),
      graph_(variant_->graph()),
      demands_(variant_->optimized.demands),
      sizes_(complete_bindings(graph_, request.sizes)),
      usage_(variant_->usage_for(request.usage)),
      built_(variant_->built_bytes(sizes_, request.usage, request.built)),
      costs_(std::move(costs)),
      source_(source),
      disk_(std::move(disk)) {
  costs_.has_arena = source.has_arena();
}

void VariantPlanner::connect_link() {
  if (has_link_) return;
  Bytes largest = largest_offloadable(graph_, sizes_);
  for (int i = 0; std::cmp_less(i, graph_.inputs.size()); ++i) {
    if (!usage_.streams(i)) continue;
    largest =
        std::max(largest, graph_.values[graph_.inputs[i].value].bytes.evaluate_integer(sizes_));
  }
  costs_.link = source_.link(largest, variant_->asks_offload);
  has_link_ = true;
}

double VariantPlanner::seconds_of(const LoweredPlan& plan) const {
  const Program& program = plan.program;
  const BackwardSelection selection = select_backward(graph_, program, usage_.seeded);
  double seconds = 0;
  for (std::size_t s = 0; s < program.steps.size(); ++s) {
    if (s < program.backward_begin || selection.runs[s]) {
      seconds += costs_.seconds[program.steps[s].node];
    }
  }
  return seconds;
}

double VariantPlanner::least_seconds() const {
  return seconds_of(*variant_->preferred);
}

Bytes VariantPlanner::keeping_peak() {
  if (!keeping_) keeping_ = evaluate(variant_->keeping);
  return keeping_->peak;
}

PlannedCall VariantPlanner::evaluate(std::shared_ptr<const LoweredPlan> plan) const {
  if (keeping_ && keeping_->plan == plan) return *keeping_;
  PlannedCall call{.variant = variant_, .plan = std::move(plan), .built = built_};
  const auto& [schedule, program] = *call.plan;
  const MemoryForecast memory = simulate(graph_, program, sizes_, usage_, costs_.scratch);
  call.peak = memory.peak + built_;
  call.held = memory.stashed;
  if (!schedule.transfers.empty()) {
    call.transfer_seconds =
        TransferPlanner(graph_, sizes_, usage_, costs_, demands_).seconds(program);
  }
  call.seconds = seconds_of(*call.plan) + call.transfer_seconds;
  return call;
}

PlannedCall VariantPlanner::with_arena(PlannedCall call,
                                       std::shared_ptr<const ArenaPlan> arena) const {
  call.arena = std::move(arena);
  if (call.arena) call.peak = call.arena->peak + built_;
  return call;
}

PlannedCall VariantPlanner::laid_out(PlannedCall call, Goal goal, Bytes enough) const {
  if (!costs_.has_arena || call.peak - built_ < smallest_arena(usage_)) return call;
  auto arena = plan_arena(graph_, call.plan->program, sizes_, usage_, costs_.scratch,
                          goal.less(built_).allowance(), std::max<Bytes>(enough - built_, 0));
  return with_arena(std::move(call), std::move(arena));
}

PlannedCall VariantPlanner::densest(const PlannedCall& call) const {
  return laid_out(evaluate(call.plan), Goal::smallest(), 0);
}

std::optional<PlannedCall> VariantPlanner::preferred(Goal goal, bool is_dense) {
  if (goal.is_smallest()) return {};
  std::shared_ptr<const LoweredPlan> plan = variant_->preferred;
  const bool streams = !usage_.streamed.empty();
  // Where nothing is asked for, the search times the weights' transfers better.
  if (streams && plan == variant_->keeping && !variant_->optimized.is_saved) return {};
  if (variant_->asks_offload || streams) {
    connect_link();
    const TransferPlanner transfers(graph_, sizes_, usage_, costs_, demands_);
    // A rule names what to offload and a saved schedule says when, if the host has room for that.
    Schedule runs = plan->schedule;
    const bool is_timed = !runs.transfers.empty() && transfers.fits_host(runs);
    if (!is_timed || streams) {
      const Homes homes = is_timed ? transfers.homes_of(runs) : transfers.demanded_homes();
      runs.transfers.clear();
      plan = lowered_plan(graph_, transfers.placed(std::move(runs), homes));
    }
  }
  PlannedCall call = evaluate(std::move(plan));
  if (!goal.is_met_by(call.peak)) return {};
  call = laid_out(std::move(call), goal, is_dense ? 0 : goal.allowance());
  return goal.is_met_by(call.peak) ? std::optional(std::move(call)) : std::nullopt;
}

std::optional<PlannedCall> VariantPlanner::reuse(const std::shared_ptr<const LoweredPlan>& plan,
                                                 Goal goal) {
  if (!plan->schedule.transfers.empty()) {
    connect_link();
    const TransferPlanner transfers(graph_, sizes_, usage_, costs_, demands_);
    if (!transfers.fits_host(plan->schedule)) return {};
  }
  PlannedCall call = evaluate(plan);
  if (!goal.is_met_by(call.peak)) return {};
  const Bytes enough =
      goal.is_smallest() ? call.peak + (call.peak / kToleratedGaps) : goal.allowance();
  call = laid_out(std::move(call), goal, enough);
  return goal.is_met_by(call.peak) ? std::optional(std::move(call)) : std::nullopt;
}

PlannedCall VariantPlanner::search(Goal goal, Bytes spare) {
  connect_link();
  const Goal aim = goal.less(built_ + spare);
  const StoredPlan stored(disk_.get(), graph_, sizes_, usage_, costs_, demands_, aim.allowance());
  if (std::optional<BudgetPlan> known = stored.find()) {
    return laid_out(evaluate(lowered_plan(graph_, std::move(known->schedule))), goal, 0);
  }
  if (!search_)
    search_.emplace(graph_, sizes_, usage_, costs_, demands_, [this] { source_.poll(); });
  std::optional<BudgetPlan> found;
  if (!aim.is_smallest()) found = search_->fit(aim.allowance());
  if (!found) found = search_->smallest();
  stored.keep(*found);
  return with_arena(evaluate(lowered_plan(graph_, std::move(found->schedule))), found->arena);
}

}  // namespace lowtide
