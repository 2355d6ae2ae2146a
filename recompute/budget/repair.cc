#include "recompute/budget/repair.h"

#include <algorithm>

#include "recompute/budget/reorder.h"

namespace lowtide::budget {
namespace {

// How many runs ahead of its reader a rebuild may go, when there is no room next to it.
constexpr int kLookBack = 48;
constexpr int kManyOffers = 128;

// Among equals the earliest buffer is the best: it is likely to cross other peaks too.
bool is_worse(const Offer& a, const Offer& b) {
  return a.price != b.price ? a.price > b.price : a.buffer > b.buffer;
}

// Removes from the heap the offer with the least cost per useful byte.
Offer take_best(std::vector<Offer>& heap, Bytes excess) {
  std::size_t best = 0;
  if (heap.front().gain > excess) {
    const auto score = [&](const Offer& offer) { return offer.price_for(excess); };
    best = std::ranges::min_element(heap, {}, score) - heap.begin();
  }
  const Offer taken = heap[best];
  for (; best > 0; best = (best - 1) / 2) heap[best] = heap[(best - 1) / 2];
  heap.front().price = std::numeric_limits<double>::lowest();
  std::ranges::pop_heap(heap, is_worse);
  heap.pop_back();
  return taken;
}

}  // namespace

void sort_offers(std::vector<Offer>& offers) {
  std::ranges::sort(offers, [](const Offer& a, const Offer& b) { return is_worse(b, a); });
}

Repair::Repair(Timeline& timeline, Bytes target)
    : timeline_(timeline),
      target_(target),
      max_price_(kMaxExchangeRate * static_cast<double>(timeline.ticks()) /
                 static_cast<double>(std::max<Bytes>(target - timeline.model().fixed, 1))),
      rebuilder_(timeline) {}

bool Repair::run(Ticks max_ticks, std::int64_t max_steps) {
  deadline_ = timeline_.effort().spent() + max_steps;
  std::vector<Offer> known;
  int lifetime = 0;  // Each drop changes what its neighbours cost, so offers last only so long.
  while (timeline_.peak() > target_) {
    if (timeline_.effort().spent() > deadline_) return false;
    if (reorder_at_peak(timeline_)) continue;
    const RunId at = timeline_.peak_run();
    // Where there are very many, most of those for the last peak cross this one too.
    int taken = std::ssize(known) > kManyOffers ? lower(at, known, max_ticks, lifetime) : 0;
    if (taken == 0) {
      known = offers(at);
      lifetime = 4 + static_cast<int>(known.size()) / 4;
      taken = lower(at, known, max_ticks, lifetime);
    }
    if (taken == 0) return false;
    lifetime -= taken;
  }
  return true;
}

std::optional<Offer> Repair::offer(BufferId buffer, RunId at) {
  if (!timeline_.crosses(buffer, at)) return std::nullopt;
  const RunId reader = timeline_.around(buffer, at).later.run;
  const std::optional<Rebuild> rebuild =
      rebuilder_.cheapest(buffer, at, reader, target_, max_price_);
  if (!rebuild) return std::nullopt;
  // Among equals, prefer to move few repeats. A chain then grows by doubling, not link by link.
  const Ticks cost = rebuild->cost + std::ssize(rebuild->absorbed);
  return Offer{buffer, cost, rebuild->gain,
               static_cast<double>(cost) / static_cast<double>(rebuild->gain)};
}

std::vector<Offer> Repair::offers(RunId at) {
  std::vector<Offer> found;
  for (const BufferId buffer : timeline_.droppable(at)) {
    if (const std::optional<Offer> one = offer(buffer, at)) found.push_back(*one);
  }
  sort_offers(found);
  return found;
}

int Repair::lower(RunId at, std::vector<Offer>& offers, Ticks max_ticks, int max_count) {
  int count = 0;
  while (!offers.empty() && count < max_count && timeline_.contains(at) &&
         timeline_.effort().spent() <= deadline_) {
    const Bytes excess = timeline_.level(at) - target_;
    if (excess <= 0) break;
    timeline_.effort().spend(offers.front().gain > excess ? 1 + std::ssize(offers) / 32 : 1);
    const Offer expected = take_best(offers, excess);
    const std::optional<Offer> actual = offer(expected.buffer, at);
    if (!actual) continue;
    if (actual->price_for(excess) > expected.price_for(excess)) {
      offers.push_back(*actual);
      std::ranges::push_heap(offers, is_worse);
    } else if (timeline_.ticks() + actual->cost <= max_ticks && drop(actual->buffer, at)) {
      ++count;
    }
  }
  return count;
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
