#include "recompute/step/step_planner.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <utility>

#include "recompute/chunking/chunk_sizes.h"
#include "recompute/offload/transfer_planner.h"
#include "recompute/step/variant_choice.h"

namespace lowtide {
namespace {

// Pressure is a request's peak with nothing recomputed, over its goal. A choice serves another
// request whose pressure is within this factor. Beyond it, the step would recompute too much.
constexpr double kPressureTolerance = 1.15;
// Where there is no pressure to compare, the peaks themselves may differ by this factor.
constexpr double kSizeTolerance = 2;
// Where sizes vary, a search leaves this much of the goal free, so that larger sizes can reuse it.
constexpr double kRoomToGrow = 0.06;
// A request that comes back this often gets a schedule of its own.
constexpr int kUsesToPlanExactly = 32;
// No search is started in the background for a smaller share of the step's time than this.
constexpr double kLeastGain = 0.01;
// A smaller head is not chunked for the sake of time.
constexpr Bytes kLargeHead = Bytes{4} << 20;
// A region that cannot be chunked is named if it has a tensor of this fraction of the minimum.
constexpr Bytes kNamedFraction = 8;
// On the curve, a more finely chunked point is at least this much slower than the one above it.
constexpr double kCurveStep = 1.005;

using Member = VariantSet::Member;

double ratio(Bytes a, Bytes b) {
  return (static_cast<double>(a) + 1) / (static_cast<double>(b) + 1);
}

bool offloads(const PlannedCall& call) {
  return std::ranges::any_of(call.plan->schedule.transfers, [&](const Transfer& transfer) {
    return !call.graph().is_input(transfer.storage);
  });
}

// What a search on another thread may ask of the device.
class FrozenSource final : public CostSource {
 public:
  FrozenSource(Link link, bool has_arena, std::function<void()> poll)
      : link_(link), has_arena_(has_arena), poll_(std::move(poll)) {}

  Link link(Bytes /*spare*/, bool /*demanded*/) override { return link_; }
  bool has_arena() override { return has_arena_; }
  void poll() override { poll_(); }

 private:
  Link link_;
  bool has_arena_;
  std::function<void()> poll_;
};

}  // namespace

// The planning of one request that the cache has no answer for.
class StepPlanner::Planning {
 public:
  Planning(StepPlanner& owner, const Request& request, Goal goal, CostSource& source,
           bool is_afresh)
      : owner_(owner),
        variants_(owner.variants_),
        request_(request),
        goal_(goal),
        source_(source),
        is_afresh_(is_afresh || owner.must_measure_),
        origin_{.key = {variants_.key_of(request.sizes), request.usage, request.built, goal}} {
    Member& whole = variants_.whole();
    origin_.keeping_peak = planner_with_known_costs(whole).keeping_peak();
    const Bytes room = std::min(goal.allowance(), request.room) - request.workspace;
    const Bindings sizes = complete_bindings(whole.variant->graph(), request.sizes);
    if (origin_.keeping_peak <= room || chunkings().size() == 1 ||
        whole.variant->largest_step(sizes, request_.usage) <= room) {
      origin_.keeping_peak = planner(whole).keeping_peak();
    }
  }

  [[nodiscard]] const PlanCache::Origin& origin() const { return origin_; }

  PlanCache::Entry search(Goal goal, Bytes spare = 0) {
    const auto member = [&](std::size_t i) -> Member& {
      return variants_.chunked(chunkings()[i], i);
    };
    const Candidates candidates{
        .count = chunkings().size(),
        .large_heads = large_heads(),
        .variant = [&](std::size_t i) -> const Variant& { return *member(i).variant; },
        .planner = [&](std::size_t i) -> VariantPlanner& { return planner(member(i)); }};
    return entry_for(choose_variant(candidates, request_, goal, spare), origin_);
  }

  // From the cheapest way to answer to the dearest.
  PlanCache::Entry reuse_or_search() {
    const std::vector<const PlanCache::Entry*> known = owner_.cache_.schedules();
    if (known.empty()) return search(goal_);
    const std::list<PlanCache::Entry>& all = owner_.cache_.entries();
    const auto alike =
        std::ranges::find_if(all, [&](const auto& e) { return has_like_chunking(e.origin); });
    Member* chosen = chunkings().size() == 1 ? &variants_.whole() : nullptr;
    if (chosen == nullptr && alike != all.end()) chosen = &variants_.member(*alike->call.variant);
    const bool sizes_vary =
        std::ranges::any_of(all, [&](const auto& e) { return e.key.sizes != origin_.key.sizes; });
    if (chosen != nullptr) {
      if (auto call = planner(*chosen).preferred(goal_, !sizes_vary)) {
        return entry_for(*call, alike != all.end() ? alike->origin : origin_);
      }
      const auto suits = [&](const PlanCache::Entry& e) {
        return e.call.variant == chosen->variant && has_like_schedule(e.origin);
      };
      if (auto entry = fastest_among(known, suits)) return *entry;
    }
    const Bytes spare =
        sizes_vary && goal_.is_fit()
            ? static_cast<Bytes>(static_cast<double>(goal_.allowance()) * kRoomToGrow)
            : 0;
    if (is_slow_to_search() && !has_room(origin_)) {
      if (auto entry = fastest_among(known, [&](const auto& e) { return is_safe(e.origin); })) {
        improve_in_background(entry->call, spare);
        return *entry;
      }
    }
    // With `spare` the schedule is not the best for this request, which a later search can tell.
    PlanCache::Origin origin = origin_;
    origin.key.goal = goal_.less(spare);
    if (chosen != nullptr) {
      PlannedCall call = planner(*chosen).search(goal_, spare);
      if (chunkings().size() == 1 || goal_.is_met_by(call.peak)) return entry_for(call, origin);
    }
    return entry_for(search(goal_, spare).call, origin);
  }

  [[nodiscard]] bool is_slow_to_search() const {
    return variants_.whole().variant->keeping->schedule.runs.size() > kMostRunsToWaitFor;
  }

  // Among the variants that have been measured, since only the caller's thread may measure.
  void improve_in_background(const PlannedCall& current, Bytes spare) {
    if (owner_.background_) return;
    std::vector<Member*> members;
    double least = current.seconds;
    for (Member& member : variants_.members()) {
      const Bindings sizes = complete_bindings(member.variant->graph(), request_.sizes);
      if (!member.costs ||
          (member.variant != current.variant &&
           member.variant->largest_step(sizes, request_.usage) > goal_.allowance()))
        continue;
      members.push_back(&member);
      least = std::min(least, planner(member).least_seconds());
    }
    if (!goal_.is_smallest() && current.seconds < least * (1 + kLeastGain)) return;
    std::ranges::stable_sort(members, {}, &Member::order);
    std::vector<std::pair<std::shared_ptr<const Variant>, CostTable>> priced;
    priced.reserve(members.size());
    for (const Member* member : members) {
      priced.emplace_back(member->variant, VariantSet::costs_at(*member, request_.sizes));
    }
    const Bytes largest =
        largest_offloadable(current.graph(), complete_bindings(current.graph(), request_.sizes));
    owner_.background_origin_ = origin_;
    owner_.is_background_outdated_ = false;
    owner_.background_.emplace(
        [priced = std::move(priced), request = request_, goal = goal_, spare,
         link = source_.link(largest, current.variant->asks_offload),
         has_arena = source_.has_arena()](const std::function<void()>& poll) {
          FrozenSource source(link, has_arena, poll);
          std::deque<VariantPlanner> planners;
          for (const auto& [variant, costs] : priced)
            planners.emplace_back(variant, request, costs, source, nullptr);
          const Candidates candidates{
              .count = planners.size(),
              .variant = [&](std::size_t i) -> const Variant& { return planners[i].variant(); },
              .planner = [&](std::size_t i) -> VariantPlanner& { return planners[i]; }};
          return choose_variant(candidates, request, goal, spare);
        });
  }

  VariantPlanner& planner(Member& member) {
    if (is_measuring_due(member)) {
      variants_.measure(member, request_.sizes, source_);
      planners_.erase(&member);
      owner_.cache_.outdate();
      owner_.is_background_outdated_ = true;
    }
    return planner_with_known_costs(member);
  }

 private:
  VariantPlanner& planner_with_known_costs(Member& member) {
    if (const auto found = planners_.find(&member); found != planners_.end()) return found->second;
    return planners_
        .try_emplace(&member, member.variant, request_,
                     VariantSet::costs_at(member, request_.sizes), source_,
                     variants_.options().cache)
        .first->second;
  }

  [[nodiscard]] bool is_measuring_due(const Member& member) const {
    if (!member.costs) return true;
    if (member.measured.contains(origin_.key.sizes)) return false;
    // Far below the goal, a workspace that is scaled from other sizes does no harm.
    const bool is_far_below_goal = origin_.keeping_peak < goal_.allowance() / 2;
    return is_afresh_ || (!is_far_below_goal && !member.costs->covers(complete_bindings(
                                                    member.variant->graph(), request_.sizes)));
  }

  // The records of each variant, from none up.
  const std::vector<std::vector<Record>>& chunkings() {
    if (!chunkings_.empty()) return chunkings_;
    const Variant& whole = *variants_.whole().variant;
    const Graph& plain = whole.optimized.plain;
    chunkings_ =
        lowtide::chunkings(plain, variants_.regions(), complete_bindings(plain, request_.sizes));
    chunkings_.insert(chunkings_.begin(), whole.chunks);
    return chunkings_;
  }

  std::size_t large_heads() {
    const Variant& whole = *variants_.whole().variant;
    const Graph& plain = whole.optimized.plain;
    const Bindings sizes = complete_bindings(plain, request_.sizes);
    std::vector<WideRegion> heads;
    for (const WideRegion& region : variants_.regions()) {
      if (region.kind == WideRegion::Kind::kHead && region.early &&
          widest(plain, region, sizes) >= kLargeHead)
        heads.push_back(region);
    }
    return std::ranges::count(request_.built, true) > 0
               ? 0
               : lowtide::chunkings(plain, heads, sizes).size();
  }

  static bool has_room(const PlanCache::Origin& origin) {
    return origin.keeping_peak <= origin.key.goal.allowance();
  }

  [[nodiscard]] double growth(const PlanCache::Origin& from) const {
    return ratio(origin_.keeping_peak, from.keeping_peak);
  }

  // The present pressure, as a multiple of that one's.
  [[nodiscard]] double pressure(const PlanCache::Origin& from) const {
    return growth(from) * ratio(from.key.goal.allowance(), goal_.allowance());
  }

  [[nodiscard]] bool has_like_schedule(const PlanCache::Origin& from) const {
    if (from.key.usage != request_.usage || from.key.built != request_.built ||
        from.key.goal.is_smallest() != goal_.is_smallest()) {
      return false;
    }
    if (goal_.is_smallest()) return std::max(growth(from), 1 / growth(from)) < kSizeTolerance;
    return 1 / pressure(from) <= kPressureTolerance;
  }

  [[nodiscard]] bool has_like_chunking(const PlanCache::Origin& from) const {
    // A new variant costs more to make than it could save on a smaller batch.
    if (has_room(from) && has_room(origin_)) {
      return from.key.usage == request_.usage && from.key.built == request_.built &&
             growth(from) < kSizeTolerance;
    }
    return !has_room(origin_) && has_like_schedule(from) &&
           (goal_.is_smallest() || pressure(from) <= kPressureTolerance);
  }

  // Any schedule that fits is safe. The smallest has nothing to fit, and its chunks must suit.
  [[nodiscard]] bool is_safe(const PlanCache::Origin& from) const {
    return !goal_.is_smallest() ||
           (from.key.goal.is_smallest() && from.key.usage == request_.usage &&
            growth(from) < kSizeTolerance);
  }

  template <typename Filter>
  std::optional<PlanCache::Entry> fastest_among(const std::vector<const PlanCache::Entry*>& known,
                                                const Filter& filter) {
    std::multimap<double, const PlanCache::Entry*> by_time;
    for (const PlanCache::Entry* entry : known) {
      if (!filter(*entry) || entry->key.usage.streamed != request_.usage.streamed) continue;
      Member& member = variants_.member(*entry->call.variant);
      const Bindings sizes = complete_bindings(member.variant->graph(), request_.sizes);
      if (member.variant != variants_.whole().variant || chunkings().size() > 1) {
        if (goal_.is_fit() &&
            member.variant->largest_step(sizes, request_.usage) > goal_.allowance())
          continue;
      }
      // For the smallest goal the nearest sizes count, and not the time.
      by_time.emplace(goal_.is_smallest() ? std::abs(std::log(growth(entry->origin)))
                                          : planner(member).seconds_of(*entry->call.plan) +
                                                entry->call.transfer_seconds,
                      entry);
    }
    for (const auto& [seconds, entry] : by_time) {
      if (auto call =
              planner(variants_.member(*entry->call.variant)).reuse(entry->call.plan, goal_)) {
        return entry_for(*call, entry->origin);
      }
    }
    return {};
  }

  [[nodiscard]] PlanCache::Entry entry_for(PlannedCall call, PlanCache::Origin origin) const {
    return {.key = origin_.key, .call = std::move(call), .origin = std::move(origin)};
  }

  StepPlanner& owner_;
  VariantSet& variants_;
  const Request& request_;
  Goal goal_;
  CostSource& source_;
  bool is_afresh_;
  PlanCache::Origin origin_;
  std::vector<std::vector<Record>> chunkings_;
  std::map<const Member*, VariantPlanner> planners_;
};

StepPlanner::StepPlanner(Graph graph, const PipelineOptions& options)
    : captured_(simplified(std::move(graph))), variants_(captured_, options) {}

Request StepPlanner::plain_request(Bindings sizes) const {
  return {std::move(sizes), default_usage(captured_), std::vector<bool>(captured_.outputs.size())};
}

void StepPlanner::take_background_result() {
  if (!background_ || !background_->is_done()) return;
  const std::optional<PlannedCall> found = background_->result();
  background_.reset();
  const PlanCache::Key& key = background_origin_.key;
  if (!found || !key.goal.is_met_by(found->peak)) return;
  const PlanCache::Entry* known = cache_.find(key);
  const bool is_better =
      known == nullptr || (key.goal.is_smallest() ? found->peak < known->call.peak
                                                  : found->seconds < known->call.seconds);
  if (is_better)
    cache_.insert({key, *found, background_origin_, !is_background_outdated_,
                   known != nullptr ? known->uses : 0});
}

PlannedCall StepPlanner::plan(const Request& request, Goal goal, CostSource& source) {
  take_background_result();
  PlanCache::Entry* known =
      cache_.find({variants_.key_of(request.sizes), request.usage, request.built, goal});
  const bool is_valid = known != nullptr && known->is_current &&
                        (!offloads(known->call) || source.link(0, false).capacity > 0);
  if (!is_valid) {
    const auto done = [&](PlanCache::Entry entry) {
      must_measure_ = false;
      return cache_.insert(std::move(entry)).call;
    };
    return done(Planning(*this, request, goal, source, false).reuse_or_search());
  }
  const PlannedCall& call = known->call;
  const bool is_borrowed = known->origin.key != known->key && call.plan != call.variant->preferred;
  if (!is_borrowed || background_ || ++known->uses != kUsesToPlanExactly) return call;
  Planning planning(*this, request, goal, source, false);
  if (!planning.is_slow_to_search()) return cache_.insert(planning.search(goal)).call;
  planning.improve_in_background(call, 0);
  return known->is_current ? call : plan(request, goal, source);
}

PlannedCall StepPlanner::plan_afresh(const Request& request, Goal goal, CostSource& source,
                                     bool may_scale) {
  return cache_.insert(Planning(*this, request, goal, source, !may_scale).search(goal)).call;
}

std::vector<PlannedCall> StepPlanner::curve(const Request& request, int points, CostSource& source,
                                            Goal most) {
  Planning planning(*this, request, points == 1 ? Goal::smallest() : most, source, false);
  const PlannedCall smallest = planning.search(Goal::smallest()).call;
  if (points == 1) return {smallest};
  PlannedCall top = planning.search(most).call;
  top = planning.planner(variants_.member(*top.variant)).densest(top);

  std::vector<PlannedCall> found;  // From the top down.
  double offset = 0;
  const Bytes range = std::max<Bytes>(top.peak - smallest.peak, 0);
  const Bytes gaps = points - 1;
  for (Bytes i = gaps; i >= 0; --i) {
    const Bytes budget = smallest.peak + (range / gaps * i) + (range % gaps * i / gaps);
    PlannedCall call = i == 0      ? smallest
                       : i == gaps ? top
                                   : planning.search(Goal::fit(budget)).call;
    if (!found.empty() && call.variant != found.back().variant) {
      // The choice has passed this variant over at larger budgets, as slower than its ops' times.
      offset = std::max(0.0, (found.back().seconds * kCurveStep) - call.seconds);
    }
    call.seconds += offset;
    if (!found.empty() && call.peak >= found.back().peak) {
      if (i > 0) continue;
      found.pop_back();
    }
    while (!found.empty() && found.back().seconds >= call.seconds) found.pop_back();
    found.push_back(std::move(call));
  }
  std::ranges::reverse(found);
  return found;
}

BudgetError StepPlanner::refusal(Bytes budget, const PlannedCall& smallest,
                                 const Request& request) {
  const Graph& graph = smallest.graph();
  std::string text = describe_peak(
      graph, smallest.plan->program, complete_bindings(graph, request.sizes),
      smallest.variant->usage_for(request.usage), costs(*smallest.variant, request.sizes).scratch);
  for (const std::string& line : unchunked(smallest, request.sizes)) text += '\n' + line;
  return {budget, smallest.peak, text};
}

std::vector<std::string> StepPlanner::unchunked(const PlannedCall& call,
                                                const Bindings& sizes) const {
  const Graph& plain = whole()->optimized.plain;
  return unchunked_regions(plain, regions(), complete_bindings(plain, sizes),
                           call.peak / kNamedFraction);
}

Bytes StepPlanner::unchunkable_head(const Bindings& sizes) const {
  const Graph& plain = whole()->optimized.plain;
  Bytes bytes = 0;
  for (const WideRegion& region : regions()) {
    if (region.refusal.empty() || region.kind != WideRegion::Kind::kHead || region.is_kept)
      continue;
    bytes += widest(plain, region, complete_bindings(plain, sizes));
  }
  return bytes;
}

bool StepPlanner::has_planned(const Request& request) const {
  return cache_.has_sizes(variants_.key_of(request.sizes));
}

void StepPlanner::measure_whole(const Request& request, Goal goal, CostSource& source) {
  const Planning measures(*this, request, goal, source, false);
}

void StepPlanner::measure(const Variant& variant, const Request& request, CostSource& source) {
  Member& member = variants_.member(variant);
  if (member.costs && member.costs->covers(complete_bindings(variant.graph(), request.sizes)))
    return;
  variants_.measure(member, request.sizes, source);
  cache_.outdate();
  is_background_outdated_ = true;
}

void StepPlanner::add_step_measurements(const Variant& variant, const Bindings& sizes,
                                        const Measurements& measurements) {
  variants_.add_step_measurements(variant, sizes, measurements);
  cache_.outdate();
  is_background_outdated_ = true;
}

void StepPlanner::forget_measurements() {
  for (Member& member : variants_.members()) member.measured.clear();
  must_measure_ = true;
  cache_.outdate();
}

CostTable StepPlanner::costs(const Variant& variant, const Bindings& sizes) const {
  return VariantSet::costs_at(variants_.member(variant), sizes);
}

MemoryForecast StepPlanner::unoptimized(const Request& request) const {
  const Member& member = variants_.whole();
  const std::vector<Bytes> known = VariantSet::costs_at(member, request.sizes).scratch;
  const Bytes overhead = known.empty() ? 0 : std::ranges::min(known);
  const Bytes unmeasured = member.costs ? 0 : request.workspace;
  std::vector<Bytes> scratch;
  scratch.reserve(captured_.nodes.size());
  for (const NodeId same : member.variant->same_as_captured) {
    scratch.push_back((same == kNone ? overhead : known[same]) + unmeasured);
  }
  if (!captured_program_) captured_program_ = lower(captured_, captured_schedule(captured_));
  Usage usage = request.usage;
  usage.streamed.clear();
  return simulate(captured_, *captured_program_, complete_bindings(captured_, request.sizes), usage,
                  scratch);
}

}  // namespace lowtide
