#include "recompute/step/stored_results.h"

#include <algorithm>
#include <bit>

#include "core/ir/dataflow.h"
#include "core/onnx/restore.h"
#include "core/text/graph_text.h"
#include "recompute/offload/transfer_planner.h"

namespace lowtide {
namespace {

constexpr std::string_view kCost = "cost";
constexpr std::string_view kPlan = "plan";

}  // namespace

// Both kinds of entry are lists of decisions, whose one cost has no name.
void StoredCosts::fetch(const std::string& signature) {
  if (cache_ == nullptr || !fetched_.insert(signature).second) return;
  if (const std::optional<std::string> entry = cache_->get(kCost, signature)) {
    try {
      remembered_[signature] = parse_decisions(*entry).costs[""];
      return;
    } catch (const GraphError&) {  // NOLINT(bugprone-empty-catch): it is measured again.
    }
  }
  remembered_.erase(signature);
  missing_.push_back(signature);
}

void StoredCosts::keep() const {
  for (const std::string& signature : missing_) {
    const auto found = remembered_.find(signature);
    if (found == remembered_.end()) continue;
    cache_->put(kCost, signature, to_text(Decisions{.costs = {{"", found->second}}}));
  }
}

StoredPlan::StoredPlan(const DiskCache* cache, const Graph& graph, const Bindings& sizes,
                       const Usage& usage, const CostTable& costs,
                       const std::vector<Demand>& demands, Bytes budget)
    : cache_(cache), graph_(graph), sizes_(sizes), usage_(usage), costs_(costs), demands_(demands) {
  if (cache == nullptr) return;
  // A symbol that sizes nothing, such as a step counter, must not keep a restart from its plan.
  Decisions call{.usage = usage};
  for (const std::string& name : size_symbols(graph)) call.sizes[name] = sizes.at(name);
  Graph unhinted = graph;
  for (Symbol& symbol : unhinted.symbols) symbol.hint = std::int64_t{0};
  key_ = to_text(unhinted) + to_text(call);
  const auto add = [&](std::int64_t number) { key_ += ' ' + std::to_string(number); };
  key_ += "limit";
  add(budget);
  add(usage.between);
  add(usage.beside);
  key_ += "\ncopies " + real_text(usage.copies);
  add(static_cast<int>(costs.has_arena));
  add(static_cast<int>(usage.is_capped));
  key_ += "\nhost";  // Free memory varies, so only its order of magnitude counts.
  add(std::bit_width(static_cast<std::uint64_t>(costs.link.capacity)));
  key_ += "\nstepping " + real_text(usage.stepping.workspace);
  std::ranges::for_each(usage.stepping.inputs, add);
  key_ += "\nstreamed";
  std::ranges::for_each(usage.streamed, add);
  key_ += "\nscratch";
  std::ranges::for_each(costs.scratch, add);
  key_ += "\ndemands";
  for (const Demand demand : demands) add(static_cast<int>(demand));
}

std::optional<BudgetPlan> StoredPlan::find() const {
  const std::optional<std::string> entry =
      cache_ != nullptr ? cache_->get(kPlan, key_) : std::nullopt;
  if (!entry) return std::nullopt;
  try {
    Decisions decisions = parse_decisions(*entry);
    const auto [seconds, peak] = decisions.costs[""];
    auto [schedule, notice] = saved_schedule(graph_, decisions);
    if (!notice.empty() ||
        !TransferPlanner(graph_, sizes_, usage_, costs_, demands_).fits_host(schedule) ||
        simulate(graph_, lower(graph_, schedule), sizes_, usage_, costs_.scratch).peak != peak) {
      return std::nullopt;
    }
    return BudgetPlan{std::move(schedule), peak, seconds};
  } catch (const GraphError&) {
    return std::nullopt;
  }
}

void StoredPlan::keep(const BudgetPlan& plan) const {
  if (cache_ == nullptr) return;
  Decisions decisions{
      .costs = {{"", {plan.seconds, plan.arena ? plan.arena->allocated_peak : plan.peak}}}};
  set_schedule(decisions, graph_, plan.schedule);
  cache_->put(kPlan, key_, to_text(decisions));
}

}  // namespace lowtide
