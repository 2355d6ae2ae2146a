#include "recompute/budget/repair.h"

#include <algorithm>

#include "recompute/budget/reorder.h"

namespace lowtide::budget {
namespace {

// How many runs ahead of its reader a rebuild may go, when there is no room next to it.
constexpr int kLookBack = 48;

}  // namespace

Repair::Repair(Timeline& timeline, Bytes target)
    : timeline_(timeline),
      target_(target),
      max_price_(kMaxExchangeRate * static_cast<double>(timeline.ticks()) /
                 static_cast<double>(std::max<Bytes>(target, 1))),
      rebuilder_(timeline) {}

bool Repair::run(Ticks max_ticks, std::int64_t max_steps) {
  const std::int64_t deadline = timeline_.effort().spent() + max_steps;
  while (timeline_.peak() > target_) {
    if (timeline_.effort().spent() > deadline) return false;
    if (reorder_at_peak(timeline_)) continue;
    const RunId at = timeline_.peak_run();
    std::vector<Offer> found = offers(at);
    // Each drop changes what its neighbours cost, so the estimates last only so long.
    const int count = 4 + static_cast<int>(found.size()) / 4;
    if (!lower(at, std::move(found), max_ticks, count)) return false;
  }
  return true;
}

std::optional<Offer> Repair::offer(BufferId buffer, RunId at) {
  if (!timeline_.crosses(buffer, at)) return std::nullopt;
  const RunId reader = timeline_.around(buffer, at).later.run;
  const std::optional<Rebuild> rebuild =
      rebuilder_.cheapest(buffer, at, reader, target_, max_price_);
  if (!rebuild) return std::nullopt;
  return Offer{buffer, rebuild->cost, rebuild->gain};
}

std::vector<Offer> Repair::offers(RunId at) {
  std::vector<Offer> found;
  for (const BufferId buffer : timeline_.droppable(at)) {
    if (const std::optional<Offer> one = offer(buffer, at)) found.push_back(*one);
  }
  // Among equals the earliest buffer comes first: it is likely to cross other peaks too.
  std::ranges::reverse(found);
  std::ranges::stable_sort(found, {}, &Offer::price);
  return found;
}

bool Repair::lower(RunId at, std::vector<Offer> offers, Ticks max_ticks, int max_count) {
  int count = 0;
  auto first = offers.begin();  // Those before it are spent.
  while (first != offers.end() && count < max_count && timeline_.contains(at)) {
    const Bytes excess = timeline_.level(at) - target_;
    if (excess <= 0) break;
    auto best = first;
    for (auto it = first; it != offers.end() && it->price() < best->price_for(excess); ++it) {
      if (it->price_for(excess) < best->price_for(excess)) best = it;
    }
    const Offer expected = *best;
    std::rotate(first, best, best + 1);
    const std::optional<Offer> actual = offer(expected.buffer, at);
    if (actual && actual->price_for(excess) > expected.price_for(excess)) {
      const auto place =
          std::ranges::lower_bound(first + 1, offers.end(), actual->price(), {}, &Offer::price);
      *first = *actual;
      std::rotate(first, first + 1, place);
      continue;
    }
    ++first;
    if (actual && timeline_.ticks() + actual->cost <= max_ticks && drop(actual->buffer, at))
      ++count;
  }
  return count > 0;
}

bool Repair::drop(BufferId buffer, RunId at) {
  if (!timeline_.crosses(buffer, at)) return false;
  const RunId reader = timeline_.around(buffer, at).later.run;
  if (try_rebuild(buffer, at, reader)) return true;

  RunId valley = reader;
  Bytes lowest = timeline_.level_before(reader);
  RunId run = timeline_.previous(reader);
  for (int i = 0; i < kLookBack && run != at && run != timeline_.turn(); ++i) {
    if (const Bytes level = timeline_.level_before(run); level < lowest) {
      lowest = level;
      valley = run;
    }
    run = timeline_.previous(run);
  }
  timeline_.effort().spend(kLookBack / 4);
  return valley != reader && try_rebuild(buffer, at, valley);
}

bool Repair::try_rebuild(BufferId buffer, RunId at, RunId before) {
  std::optional<Rebuild> rebuild = rebuilder_.cheapest(buffer, at, before, target_, max_price_);
  if (!rebuild) return false;
  const std::size_t mark = timeline_.mark();
  const Bytes peak = timeline_.peak();
  const Bytes level = timeline_.level(at);
  const Bytes allowed = std::max({level - 1, target_, timeline_.level(before) - 1});
  const RunId anchor = timeline_.previous(before);
  apply(timeline_, *std::move(rebuild));
  const bool has_room =
      !timeline_.contains(anchor) || !timeline_.contains(before) ||
      timeline_.next(anchor) == before ||
      timeline_.highest(timeline_.next(anchor), timeline_.previous(before)) <= allowed;
  if (has_room && timeline_.meets_demands() && timeline_.peak() <= std::max(peak, target_) &&
      (!timeline_.contains(at) || timeline_.level(at) < level)) {
    return true;
  }
  timeline_.undo(mark);
  return false;
}

}  // namespace lowtide::budget
