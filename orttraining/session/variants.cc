#include "orttraining/session/variants.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <set>

#include "core/actions/chunk/chunk_ops.h"
#include "orttraining/executor/kernel_scope.h"
#include "recompute/budget/budget_planner.h"
#include "recompute/chunking/chunk_sizes.h"

namespace lowtide {
namespace {

// Whatever was measured, a rung counts as this much slower than the one before. So noise never buys
// more chunks.
constexpr double kRungCost = 1.005;
// Where all fits, a head is still chunked if its loss ignores this share of the rows, its scores
// are this large, and the step gets faster by this factor.
constexpr double kMostScored = 0.5;
constexpr Bytes kSmallestSkipped = Bytes{4} << 20;
constexpr double kSkippingGain = 1.03;
constexpr std::size_t kMaxDecisions = 32;
// A region that cannot be chunked is named if it has a tensor of this fraction of the minimum.
constexpr Bytes kNamedFraction = 8;

// Of the labels that the graph's last loss takes from an input, the share that it does not ignore.
double scored_share(const Graph& graph, const Bindings& sizes,
                    const std::vector<c10::IValue>& inputs) {
  const auto loss = std::find_if(graph.nodes.rbegin(), graph.nodes.rend(),
                                 [](const Node& node) { return node.op == kNllLoss; });
  if (loss == graph.nodes.rend()) return 1;
  const Value& scores = graph.values[graph.root(operands(*loss)[0])];
  if (scores.bytes.evaluate_integer(sizes) < kSmallestSkipped) return 1;
  ValueId labels = operands(*loss)[1];
  while (!graph.is_input(labels)) {
    const std::vector<ValueId> read = operands(graph.nodes[graph.values[labels].producer]);
    if (read.size() != 1) return 1;
    labels = read.front();
  }
  const auto at = std::ranges::find(graph.inputs, labels, &Input::value) - graph.inputs.begin();
  const at::Tensor& given = inputs[at].toTensor();
  if (given.numel() == 0) return 1;
  const KernelScope scope;
  const std::int64_t ignored = std::get<Expr>(loss->arguments[4].data).evaluate_integer(sizes);
  return given.ne(ignored).count_nonzero().item<double>() / static_cast<double>(given.numel());
}

double seconds_of(const Schedule& schedule, const CostTable& costs) {
  double seconds = 0;
  for (const NodeId n : schedule.runs) seconds += costs.seconds[n];
  return seconds;
}

// What the caller then does with the output's rows is not in the plan, nor in its time.
bool leaves_work_to_caller(const Variant& variant, const Request& request) {
  return std::ranges::any_of(variant.lazy, [&](const LazyOutputSpec& spec) {
    return request.usage.seeded[spec.output] || request.built[spec.output];
  });
}

}  // namespace

Variants::Variants(const Graph& captured, PipelineOptions options, std::shared_ptr<Host> host,
                   std::shared_ptr<Offloader> offloader)
    : captured_(captured),
      options_(std::move(options)),
      host_(std::move(host)),
      offloader_(std::move(offloader)) {
  made_.push_back(std::make_unique<Variant>(captured_, options_, host_, offloader_));
}

const std::vector<WideRegion>& Variants::regions() {
  if (regions_) return *regions_;
  const Optimized& optimized = whole().optimized;
  const bool plan_has_chunks =
      std::ranges::count(optimized.plain.nodes, ops::kChunked, &Node::op) > 0;
  if (options_.exact || !options_.has_budget || plan_has_chunks) return regions_.emplace();
  std::set<std::string> kept;
  for (std::size_t v = 0; v < optimized.demands.size(); ++v) {
    if (optimized.demands[v] == Demand::kKeep) kept.insert(optimized.graph.values[v].name);
  }
  return regions_.emplace(find_wide_regions(optimized.plain, kept));
}

std::vector<std::vector<Record>> Variants::ladder(const Request& request) {
  const Graph& plain = whole().optimized.plain;
  auto rungs = chunk_ladder(plain, regions(), complete_bindings(plain, request.sizes));
  rungs.insert(rungs.begin(), whole().chunks);
  return rungs;
}

Variant& Variants::variant_for(const std::vector<Record>& chunks) {
  for (const auto& variant : made_) {
    if (variant->chunks == chunks) return *variant;
  }
  PipelineOptions options = options_;
  options.chunks = chunks;
  options.recompute.plan.schedule.reset();  // It is for the whole variant.
  return *made_.emplace_back(std::make_unique<Variant>(captured_, options, host_, offloader_));
}

void Variants::refresh(Variant& variant, const Request& request) {
  considered_.push_back(&variant);
  const bool is_first = !variant.costs.has_samples();
  const bool is_due = doubted_ || request.has_new_kernels;
  const bool may_be_due = is_due || (request.is_new && !request.is_roomy);
  if (!is_first && (!may_be_due || std::ranges::count(fresh_, &variant) > 0)) return;
  const Bindings sizes = complete_bindings(variant.graph(), request.sizes);
  if (!is_first && !is_due && variant.costs.covers(sizes)) return;
  variant.measure(sizes, *request.inputs, scored_.value_or(1));
  fresh_.push_back(&variant);
  if (is_first && lesson_) teach(variant, *lesson_);
}

void Variants::measure_whole(const Request& request, Bytes bytes) {
  fresh_.clear();
  considered_.clear();
  doubted_ = false;
  if (!request.is_new) return;
  const Bindings sizes = complete_bindings(whole().graph(), request.sizes);
  if (!scored_ && options_.has_budget && !options_.exact) {
    scored_ = scored_share(whole().optimized.plain, sizes, *request.inputs);
  }
  const Bytes room = bytes - request.workspace;
  if (whole().plans.unoptimized_peak(sizes, whole().usage_for(request.usage)) <= room ||
      ladder(request).size() == 1 || whole().largest_step(sizes) <= room) {
    refresh(whole(), request);
  }
}

bool Variants::doubt_costs() {
  decisions_.clear();
  return doubted_ = std::ranges::any_of(considered_, [&](const Variant* variant) {
           return std::ranges::count(fresh_, variant) == 0;
         });
}

void Variants::teach(Variant& variant, const Lesson& lesson) const {
  const std::vector<NodeId> same = same_nodes(variant.graph(), lesson.source->graph());
  Measurements measurements;
  for (NodeId n = 0; std::cmp_less(n, same.size()); ++n) {
    const auto found = lesson.measurements.find(&variant == lesson.source ? n : same[n]);
    if (found != lesson.measurements.end()) measurements.emplace(n, found->second);
  }
  variant.costs.add(complete_bindings(variant.graph(), lesson.sizes), std::move(measurements));
  variant.plans.forget_costs();
}

void Variants::learn(const Variant& source, const Bindings& sizes,
                     const Measurements& measurements) {
  lesson_ = {&source, sizes, measurements};
  for (const auto& variant : made_) {
    if (variant->costs.has_samples()) teach(*variant, *lesson_);
  }
  decisions_.clear();
}

bool Variants::skipping_pays(const Request& request) {
  return scored_.value_or(1) <= kMostScored && std::ranges::count(request.built, true) == 0 &&
         std::ranges::any_of(regions(), [](const WideRegion& r) { return r.skips && r.early; });
}

Pick Variants::plan(Variant& variant, const Request& request, Bytes bytes) {
  refresh(variant, request);
  const Bindings sizes = complete_bindings(variant.graph(), request.sizes);
  const Bytes built = variant.built_bytes(sizes, request.usage, request.built);
  Choice choice = variant.plans.choose(sizes, variant.usage_for(request.usage),
                                       {.bytes = std::max<Bytes>(bytes - built, 0)});
  choice.peak += built;
  return {&variant, std::move(choice)};
}

Pick Variants::repeat_decision(const Request& request, Bytes unoptimized, Bytes bytes) {
  for (const Decision& known : decisions_) {
    if (known.usage != request.usage || known.built != request.built) continue;
    if (known.unoptimized == unoptimized && known.bytes == bytes) {
      return plan(*known.variant, request, bytes);
    }
  }
  for (const Decision& known : decisions_) {
    const double pressure =
        (static_cast<double>(unoptimized) + 1) / (static_cast<double>(known.unoptimized) + 1) *
        (static_cast<double>(known.bytes) + 1) / (static_cast<double>(bytes) + 1);
    const bool is_alike = std::max(pressure, 1 / pressure) <= (bytes == 0 ? 2 : kPressureTolerance);
    // A new variant costs more to make than it could save on a batch that is smaller still.
    const bool had_room = known.unoptimized <= known.bytes && pressure <= 1;
    if (known.usage != request.usage || known.built != request.built || !(is_alike || had_room)) {
      continue;
    }
    Pick pick = plan(*known.variant, request, bytes);
    return bytes == 0 || pick.choice.peak <= bytes ? pick : Pick();
  }
  return {};
}

Pick Variants::choose(const Request& request, Bytes bytes) {
  const Bindings sizes = complete_bindings(whole().graph(), request.sizes);
  const Bytes unoptimized = whole().plans.unoptimized_peak(sizes, whole().usage_for(request.usage));
  const Bytes unmeasured = whole().costs.has_samples() ? 0 : request.workspace;
  if (unoptimized <= bytes - unmeasured && !skipping_pays(request)) {
    if (Pick pick = plan(whole(), request, bytes); pick.choice.peak <= bytes) return pick;
  }
  if (regions().empty()) return plan(whole(), request, bytes);
  Pick pick = repeat_decision(request, unoptimized, bytes);
  if (pick.variant != nullptr) return pick;
  if (bytes > 0) pick = fastest(request, bytes);
  if (pick.variant == nullptr) pick = smallest(request, bytes);
  if (decisions_.size() == kMaxDecisions) decisions_.pop_back();
  decisions_.push_front({request.usage, request.built,
                         whole().plans.unoptimized_peak(sizes, whole().usage_for(request.usage)),
                         bytes, pick.variant});
  return pick;
}

Pick Variants::fastest(const Request& request, Bytes bytes) {
  Pick best;
  double best_seconds = HUGE_VAL;
  double least = 0;  // No later rung counts as faster.
  for (const std::vector<Record>& chunks : ladder(request)) {
    if (best_seconds <= least) break;
    Variant& variant = variant_for(chunks);
    const Bindings sizes = complete_bindings(variant.graph(), request.sizes);
    // Even measuring it would break the budget.
    if (variant.largest_step(sizes) > bytes - request.workspace) continue;
    if (best.variant == &whole() && leaves_work_to_caller(variant, request)) break;
    refresh(variant, request);
    const CostTable costs = variant.costs.at(sizes);
    const double own = seconds_of(variant.plans.preferred().schedule, costs);
    const bool only_skips = best.variant == &whole() && least == 0;
    const double start = std::max(least, only_skips ? own * kSkippingGain : own);
    least = &variant == &whole() && skipping_pays(request) ? 0 : start * kRungCost;
    if (best_seconds <= start) break;
    Pick pick = plan(variant, request, bytes);
    const double seconds =
        start - own + seconds_of(pick.choice.plan->schedule, costs) + pick.choice.transfer_seconds;
    if (pick.choice.peak > bytes || seconds >= best_seconds) continue;
    best = std::move(pick);
    best_seconds = seconds;
  }
  return best;
}

// Built outputs do not count here: only while an output is lazy can it show that it is no longer
// built.
Pick Variants::smallest(const Request& request, Bytes bytes) {
  Pick best;
  Bytes best_peak = Limit::kUnlimited;
  const std::vector<std::vector<Record>> rungs = ladder(request);
  for (auto chunks = rungs.rbegin(); chunks != rungs.rend(); ++chunks) {
    Variant& variant = variant_for(*chunks);
    const Bindings sizes = complete_bindings(variant.graph(), request.sizes);
    if (variant.largest_step(sizes) > best_peak) continue;
    Pick pick = plan(variant, request, bytes);
    const Bytes peak = pick.choice.peak - variant.built_bytes(sizes, request.usage, request.built);
    if (peak > best_peak) continue;
    best = std::move(pick);
    best_peak = peak;
  }
  return best;
}

void Variants::require_fit(const Request& request, Limit limit) {
  const Pick pick = choose(request, limit.bytes);
  if (pick.choice.peak <= limit.hard) return;
  Variant& variant = *pick.variant;
  try {
    variant.plans.choose(complete_bindings(variant.graph(), request.sizes),
                         variant.usage_for(request.usage), limit);
  } catch (const BudgetError& error) {
    const Graph& plain = whole().optimized.plain;
    throw BudgetError(
        error.what() + refusals_text(plain, regions(), complete_bindings(plain, request.sizes),
                                     error.minimum_bytes() / kNamedFraction),
        error.minimum_bytes());
  }
}

std::vector<std::pair<Bytes, double>> Variants::curve(const Request& request, int points) {
  std::vector<std::pair<Bytes, double>> all;
  double least = 0;
  double slowest_whole = 0;
  for (const std::vector<Record>& chunks : ladder(request)) {
    Variant& variant = variant_for(chunks);
    refresh(variant, request);
    const Bindings sizes = complete_bindings(variant.graph(), request.sizes);
    const std::vector<BudgetPlan> plans =
        BudgetPlanner(variant.graph(), sizes, variant.usage_for(request.usage),
                      variant.plans.costs_at(sizes), variant.plans.demands(), variant.poller())
            .curve(points);
    if (&variant == &whole()) slowest_whole = plans.front().seconds;
    const bool is_last_resort = &variant != &whole() && leaves_work_to_caller(variant, request);
    const double own = plans.back().seconds;
    const double start = std::max({own, least, is_last_resort ? slowest_whole * kRungCost : 0});
    least = &variant == &whole() && skipping_pays(request) ? 0 : start * kRungCost;
    for (const BudgetPlan& plan : plans) all.emplace_back(plan.peak, plan.seconds + (start - own));
  }
  std::ranges::sort(all);
  std::vector<std::pair<Bytes, double>> best;
  for (const auto& point : all) {
    if (best.empty() || point.second < best.back().second) best.push_back(point);
  }
  // Drops the point whose neighbours are closest, and never an end.
  while (std::ssize(best) > std::max(points, 2)) {
    std::size_t crowded = 1;
    const auto gap = [&](std::size_t i) { return best[i + 1].first - best[i - 1].first; };
    for (std::size_t i = 2; i + 1 < best.size(); ++i) crowded = gap(i) < gap(crowded) ? i : crowded;
    best.erase(best.begin() + static_cast<std::ptrdiff_t>(crowded));
  }
  return best;
}

}  // namespace lowtide
