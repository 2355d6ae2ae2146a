#include "recompute/step/plan_cache.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/ir/dataflow.h"
#include "recompute/budget/budget_planner.h"
#include "recompute/offload/transfer_planner.h"
#include "recompute/step/stored_results.h"

namespace lowtide {
namespace {

// Where sizes vary, plans leave this much of the budget free, so that larger sizes can borrow them.
constexpr double kRoomToGrow = 0.06;
// Sizes that come back this often get a schedule of their own.
constexpr int kUsesToPlanExactly = 32;

std::shared_ptr<const LoweredPlan> lowered(const Graph& graph, Schedule schedule) {
  Program program = lower(graph, schedule);
  return std::make_shared<LoweredPlan>(LoweredPlan{std::move(schedule), std::move(program)});
}

double ratio(Bytes a, Bytes b) {
  return static_cast<double>(a + 1) / static_cast<double>(b + 1);
}

}  // namespace

PlanCache::PlanCache(const Graph& graph, const CostModel& costs, Schedule preferred,
                     std::vector<Demand> demands, std::function<void()> poll, LinkSource link)
    : graph_(graph),
      costs_(costs),
      demands_(std::move(demands)),
      poll_(std::move(poll)),
      link_(std::move(link)),
      asks_offload_(!preferred.transfers.empty() ||
                    std::ranges::count(demands_, Demand::kOffload) > 0),
      captured_(lowered(graph, captured_schedule(graph))),
      preferred_(preferred == captured_->schedule ? captured_
                                                  : lowered(graph, std::move(preferred))) {
  const std::set<std::string> names = size_symbols(graph);
  size_symbols_.assign(names.begin(), names.end());
}

std::vector<Number> PlanCache::key_of(const Bindings& sizes) const {
  std::vector<Number> key;
  key.reserve(size_symbols_.size());
  for (const std::string& name : size_symbols_) key.push_back(sizes.at(name));
  return key;
}

bool PlanCache::knows(const Bindings& sizes, const Usage& usage) const {
  const std::vector<Number> key = key_of(sizes);
  return std::ranges::any_of(calls_,
                             [&](const auto& c) { return c.sizes == key && c.usage == usage; });
}

PlanCache::KnownCall& PlanCache::call_for(const Bindings& sizes, const Usage& usage) {
  std::vector<Number> key = key_of(sizes);
  const auto found = std::ranges::find_if(
      calls_, [&](const auto& c) { return c.sizes == key && c.usage == usage; });
  if (found != calls_.end()) {
    calls_.splice(calls_.begin(), calls_, found);
    return calls_.front();
  }
  const Bytes peak =
      simulate(graph_, captured_->program, sizes, usage, costs_.at(sizes).scratch).peak;
  if (calls_.size() == kMaxCalls) calls_.pop_back();
  return calls_.emplace_front(
      KnownCall{.sizes = std::move(key), .usage = usage, .unoptimized = peak});
}

Bytes PlanCache::unoptimized_peak(const Bindings& sizes, const Usage& usage) {
  return call_for(sizes, usage).unoptimized;
}

void PlanCache::forget_costs() {
  calls_.clear();
}

Link PlanCache::link_at(const Bindings& sizes) const {
  return link_ ? link_(largest_offloadable(graph_, sizes), asks_offload_) : Link();
}

CostTable PlanCache::costs_at(const Bindings& sizes) const {
  CostTable costs = costs_.at(sizes);
  costs.link = link_at(sizes);
  costs.has_arena = has_arena_;
  return costs;
}

Choice PlanCache::laid_out(Choice choice, const KnownCall& call, const Bindings& sizes,
                           const CostTable& costs, Bytes goal) const {
  if (!has_arena_ || choice.peak < kSmallestArena) return choice;
  choice.arena = plan_arena(graph_, choice.plan->program, sizes, call.usage, costs.scratch,
                            call.limit.bytes, goal);
  if (choice.arena) choice.peak = choice.arena->peak;
  return choice;
}

Choice PlanCache::as_preferred(const Bindings& sizes, const Usage& usage,
                               const CostTable& costs) const {
  const TransferPlanner transfers(graph_, sizes, usage, costs, demands_);
  Schedule schedule = preferred_->schedule;
  if (!asks_offload_ || (!schedule.transfers.empty() && transfers.fits_host(schedule))) {
    return {preferred_, simulate(graph_, preferred_->program, sizes, usage, costs.scratch).peak,
            transfers.seconds(schedule, preferred_->program)};
  }
  schedule.transfers.clear();
  OffloadPlan placed = transfers.place(std::move(schedule), TransferPlanner::kAnyPeak);
  return {lowered(graph_, std::move(placed.schedule)), placed.peak, placed.seconds};
}

Choice PlanCache::choose(const Bindings& sizes, const Usage& usage, Limit limit) {
  KnownCall& call = call_for(sizes, usage);
  const bool is_current =
      call.choice.plan && call.limit.bytes == limit.bytes && call.choice.peak <= limit.hard &&
      (call.choice.plan->schedule.transfers.empty() || link_(0, false).capacity > 0);
  const bool is_due = is_current && call.borrowed && ++call.uses >= kUsesToPlanExactly;
  if (is_current && !is_due) return call.choice;

  call.limit = limit;
  call.choice = {};
  call.borrowed = false;
  const bool keeps_all = preferred_ == captured_ && !asks_offload_;
  if (keeps_all && !has_arena_ && call.unoptimized <= limit.bytes) {
    return call.choice = {captured_, call.unoptimized};
  }
  // The link is left alone unless the plan asks for it or the budget binds.
  CostTable costs = asks_offload_ ? costs_at(sizes) : costs_.at(sizes);
  Choice asked =
      keeps_all ? Choice{captured_, call.unoptimized} : as_preferred(sizes, usage, costs);
  if (asked.peak <= limit.bytes) {
    // The first sizes get a dense layout. Where sizes vary, any that fits will do.
    const bool has_other_sizes = std::ranges::any_of(
        calls_, [&](const KnownCall& other) { return other.sizes != call.sizes; });
    asked = laid_out(std::move(asked), call, sizes, costs, has_other_sizes ? limit.bytes : 0);
    if (asked.peak <= limit.bytes) return call.choice = std::move(asked);
  }
  costs.link = link_at(sizes);
  costs.has_arena = has_arena_;

  const bool is_first = std::ranges::count(plans_, usage, &KnownPlan::usage) == 0;
  if (!is_due) call.choice = borrow(call, sizes, costs);
  call.borrowed = !is_due && !is_first;
  if (!call.choice.plan) call.choice = plan(call, sizes, costs, !call.borrowed);
  return call.choice;
}

Choice PlanCache::borrow(const KnownCall& call, const Bindings& sizes,
                         const CostTable& costs) const {
  const TransferPlanner transfers(graph_, sizes, call.usage, costs, demands_);
  Choice best;
  double best_seconds = 0;
  for (const KnownPlan& known : plans_) {
    const double growth = ratio(call.unoptimized, known.unoptimized);
    const bool is_smallest = known.budget == 0;
    const Bytes wanted = call.limit.bytes;
    // A smallest schedule is not tried for a real budget, which a new one might just meet.
    const bool suits = is_smallest ? wanted == 0 && growth > 0.5 && growth < 2
                                   : ratio(wanted, known.budget) / growth <= kPressureTolerance;
    if (!suits || known.usage != call.usage || !transfers.fits_host(known.plan->schedule)) continue;
    const Bytes peak = simulate(graph_, known.plan->program, sizes, call.usage, costs.scratch).peak;
    const double added = transfers.seconds(known.plan->schedule, known.plan->program);
    double seconds = added;
    for (const NodeId node : known.plan->schedule.runs) seconds += costs.seconds[node];
    if ((is_smallest || peak <= wanted) && (!best.plan || seconds < best_seconds)) {
      best = {known.plan, peak, added};
      best_seconds = seconds;
    }
  }
  if (!best.plan) return {};
  // A smallest schedule has no limit to stop its search at.
  const Bytes goal = call.limit.bytes > 0 ? call.limit.bytes : best.peak + (best.peak / 20);
  best = laid_out(std::move(best), call, sizes, costs, goal);
  return call.limit.bytes == 0 || best.peak <= call.limit.bytes ? best : Choice();
}

Choice PlanCache::plan(const KnownCall& call, const Bindings& sizes, const CostTable& costs,
                       bool exactly) {
  const Limit limit = call.limit;
  const auto room =
      static_cast<Bytes>(static_cast<double>(limit.bytes) * (exactly ? 0 : kRoomToGrow));
  Bytes budget = limit.bytes - room;
  const StoredPlan stored(disk_.get(), graph_, sizes, call.usage, costs, demands_,
                          {budget, limit.hard});
  BudgetPlan found;
  if (std::optional<BudgetPlan> known = stored.find()) {
    found = std::move(*known);
    const Choice restored =
        laid_out({lowered(graph_, found.schedule), found.peak}, call, sizes, costs, 0);
    found.peak = restored.peak;
    found.arena = restored.arena;
    if (budget > 0) budget = std::max(budget, found.peak);
  } else {
    BudgetPlanner planner(graph_, sizes, call.usage, costs, demands_, poll_);
    try {
      found = budget > 0 ? planner.plan(budget) : planner.smallest();
    } catch (const BudgetError& error) {
      budget = std::min(error.minimum_bytes(), limit.hard);
      found = planner.plan(budget);
    }
    stored.keep(found);
  }
  if (plans_.size() == kMaxPlans) plans_.pop_front();
  plans_.push_back(
      {lowered(graph_, std::move(found.schedule)), call.usage, call.unoptimized, budget});
  const std::shared_ptr<const LoweredPlan>& chosen = plans_.back().plan;
  const TransferPlanner transfers(graph_, sizes, call.usage, costs, demands_);
  return {chosen, found.peak, transfers.seconds(chosen->schedule, chosen->program), found.arena};
}

}  // namespace lowtide
