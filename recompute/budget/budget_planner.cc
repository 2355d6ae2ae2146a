#include "recompute/budget/budget_planner.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/schedule/program.h"
#include "core/strings.h"
#include "recompute/budget/frontier.h"
#include "recompute/budget/graph_problem.h"
#include "recompute/offload/transfer_planner.h"

namespace lowtide {
namespace {

constexpr Bytes kDemandedOnly = TransferPlanner::kAnyPeak;
constexpr Bytes kAllThatHelp = 0;
// After a layout that does not fit, the next schedule aims lower by half of the excess, since it
// may well pack better, and by this share for each try so far.
constexpr double kLayoutMargin = 0.003;

}  // namespace

class BudgetPlanner::State {
 public:
  State(const Graph& graph, Bindings sizes, Usage usage, CostTable costs,
        std::vector<Demand> demands, std::function<void()> poll)
      : graph_(graph),
        sizes_(std::move(sizes)),
        usage_(std::move(usage)),
        costs_(std::move(costs)),
        demands_(std::move(demands)),
        poll_(std::move(poll)),
        transfers_(graph_, sizes_, usage_, costs_, demands_) {
    const std::size_t nodes = graph.nodes.size();
    if (costs_.seconds.size() != nodes ||
        (!costs_.scratch.empty() && costs_.scratch.size() != nodes) ||
        (!demands_.empty() && demands_.size() != graph.values.size()) ||
        usage_.seeded.size() != graph.outputs.size() ||
        usage_.held.size() != graph.outputs.size() ||
        (!usage_.stepping.inputs.empty() && usage_.stepping.inputs.size() != graph.inputs.size())) {
      throw Error("cannot plan: the costs, demands or usage are for another graph");
    }
  }

  const BudgetPlan& fastest() {
    if (!fastest_) fastest_ = with_transfers(least_recomputation(), kDemandedOnly);
    return *fastest_;
  }

  const BudgetPlan& smallest() {
    if (smallest_) return *smallest_;
    const budget::Solution& plain = frontier(kDemandedOnly).smallest();
    BudgetPlan plan =
        transfers_.has_choices()
            ? *allocating(std::min(plain.peak, frontier(kAllThatHelp).smallest().peak))
            : to_plan(plain, kDemandedOnly);
    return smallest_.emplace(laid_out(std::move(plan), 0));
  }

  std::optional<BudgetPlan> fit(Bytes budget) {
    Bytes target = budget;
    for (int tries = 1; std::optional<BudgetPlan> found = allocating(target); ++tries) {
      const Bytes allocated = found->peak;
      BudgetPlan plan = laid_out(std::move(*found), budget);
      if (plan.peak <= budget) return plan;
      target = allocated - ((plan.peak - budget) / 2) -
               static_cast<Bytes>(kLayoutMargin * tries * static_cast<double>(budget));
    }
    return smallest().peak <= budget ? std::optional(smallest()) : std::nullopt;
  }

  BudgetPlan plan(Bytes budget) {
    if (std::optional<BudgetPlan> found = fit(budget)) return *std::move(found);
    const BudgetPlan& floor = smallest();
    throw BudgetError(
        budget, floor.peak,
        describe_peak(graph_, lower(graph_, floor.schedule), sizes_, usage_, costs_.scratch));
  }

 private:
  [[nodiscard]] BudgetPlan laid_out(BudgetPlan plan, Bytes budget) const {
    if (!costs_.has_arena) return plan;
    plan.arena =
        plan_arena(graph_, lower(graph_, plan.schedule), sizes_, usage_, costs_.scratch, budget);
    if (plan.arena) plan.peak = plan.arena->peak;
    return plan;
  }

  // The fastest that allocates at most `budget`. Each of the two families gives one answer for all
  // budgets from that answer's peak up to this one. So taking the faster keeps both monotone.
  std::optional<BudgetPlan> allocating(Bytes budget) {
    if (fastest().peak <= budget) return fastest();
    std::optional<BudgetPlan> offloading = plan_offload(budget);
    const budget::Solution* plain = frontier(kDemandedOnly).fit(budget);
    if (plain != nullptr && (!offloading || plain->seconds <= offloading->seconds)) {
      return to_plan(*plain, kDemandedOnly);
    }
    return offloading;
  }

  const Program& captured() {
    if (!captured_) captured_ = lower(graph_, captured_schedule(graph_));
    return *captured_;
  }

  // Without transfers, and without its peak.
  BudgetPlan least_recomputation() {
    if (std::ranges::count(demands_, Demand::kRecompute) > 0) {
      return runs_of(frontier(kDemandedOnly).fastest().sequence);
    }
    BudgetPlan plan{.schedule = captured_schedule(graph_)};
    const std::vector<bool> running = budget::running_nodes(
        graph_, captured(), select_backward(graph_, captured(), usage_.seeded));
    for (const NodeId n : plan.schedule.runs) plan.seconds += running[n] ? costs_.seconds[n] : 0;
    return plan;
  }

  std::optional<BudgetPlan> plan_offload(Bytes budget) {
    if (!transfers_.has_choices()) return {};
    budget::Frontier& family = frontier(kAllThatHelp);
    const budget::Solution* solution = family.fit(budget);
    if (solution == nullptr) return {};
    return to_plan(*solution, solution == &family.fastest() ? budget : kAllThatHelp);
  }

  // The search sees transfers only in the peaks that it measures, and aims higher by what they
  // save.
  budget::Frontier& frontier(Bytes transfer_goal) {
    std::optional<budget::Frontier>& known = transfer_goal == kDemandedOnly ? plain_ : offloading_;
    if (known) return *known;
    if (!problem_) problem_.emplace(graph_, captured(), sizes_, usage_, costs_, demands_);
    const auto measure = [this, transfer_goal](const budget::Sequence& sequence) {
      if (poll_) poll_();
      const OffloadPlan placed = transfers_.place(problem_->schedule(sequence), transfer_goal);
      return budget::Frontier::Measured{placed.peak, placed.seconds};
    };
    return known.emplace(problem_->problem(), measure, poll_);
  }

  BudgetPlan runs_of(const budget::Sequence& sequence) {
    const double seconds = frontier(kDemandedOnly).seconds_of(sequence);
    return {.schedule = problem_->schedule(sequence), .seconds = seconds};
  }

  [[nodiscard]] BudgetPlan with_transfers(BudgetPlan runs, Bytes goal) const {
    OffloadPlan placed = transfers_.place(std::move(runs.schedule), goal);
    return {std::move(placed.schedule), placed.peak, runs.seconds + placed.seconds};
  }

  BudgetPlan to_plan(const budget::Solution& solution, Bytes transfer_goal) {
    return with_transfers(runs_of(solution.sequence), transfer_goal);
  }

  const Graph& graph_;
  Bindings sizes_;
  Usage usage_;
  CostTable costs_;
  std::vector<Demand> demands_;
  std::function<void()> poll_;
  TransferPlanner transfers_;
  // Each is made when first needed.
  std::optional<Program> captured_;
  std::optional<BudgetPlan> fastest_, smallest_;
  std::optional<budget::GraphProblem> problem_;
  std::optional<budget::Frontier> plain_, offloading_;
};

BudgetPlanner::BudgetPlanner(const Graph& graph, Bindings sizes, Usage usage, CostTable costs,
                             std::vector<Demand> demands, std::function<void()> poll)
    : state_(std::make_unique<State>(graph, std::move(sizes), std::move(usage), std::move(costs),
                                     std::move(demands), std::move(poll))) {}

BudgetPlanner::BudgetPlanner(BudgetPlanner&&) noexcept = default;
BudgetPlanner& BudgetPlanner::operator=(BudgetPlanner&&) noexcept = default;
BudgetPlanner::~BudgetPlanner() = default;

BudgetPlan BudgetPlanner::plan(Bytes budget) {
  return state_->plan(budget);
}

std::optional<BudgetPlan> BudgetPlanner::fit(Bytes budget) {
  return state_->fit(budget);
}

BudgetPlan BudgetPlanner::smallest() {
  return state_->smallest();
}

}  // namespace lowtide
