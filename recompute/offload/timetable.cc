#include "recompute/offload/timetable.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "recompute/offload/link_model.h"

namespace lowtide {
namespace {

// Slack, as multiples of a typical copy. A layer has a handful of large tensors, so the last is
// enough to have a whole one under way.
constexpr std::array kSlacks{0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0};
// What twice the memory is taken to save of a step's time, by less recomputation.
constexpr double kWorthOfMemory = 0.05;
// Two uses that are closer than this share of the step belong to one layer.
constexpr double kShortShare = 1.0 / 32;

// Half of all bytes cross the link in copies of at least this size.
Bytes typical_bytes(const Gaps& gaps) {
  std::vector<Bytes> sizes;
  Bytes rest = 0;
  for (const Gap& gap : gaps.all) rest += sizes.emplace_back(gap.bytes);
  std::ranges::sort(sizes);
  for (const Bytes size : sizes) {
    rest -= 2 * size;
    if (rest <= 0) return size;
  }
  return 0;
}

double copy_seconds(const Gap& gap, double rate) {
  return static_cast<double>(gap.copied) / (kLinkHeadroom * rate);
}

}  // namespace

Timetable::Timetable(std::shared_ptr<const Gaps> gaps, const Link& link, Bytes slack)
    : gaps_(std::move(gaps)), link_(link), levels_(gaps_->levels) {
  for (const Gap& gap : gaps_->all) trips_.push_back({&gap, gap.idle, gap.needed});
  const Bytes cap = levels_.peak() + slack;
  cancel_short_trips(cap, slack);
  find_stores();
  const std::vector<std::size_t> releases = hidden_releases();
  advance_fetches(cap, releases);
  delay_releases(cap, releases);
  cancel_what_fits(std::min(cap, levels_.peak()));
  finish();
}

std::vector<Timetable> Timetable::ladder(const std::shared_ptr<const Gaps>& gaps,
                                         const Link& link) {
  const auto typical = static_cast<double>(typical_bytes(*gaps));
  std::vector<Timetable> rungs;
  for (const double slack : kSlacks) {
    Timetable next(gaps, link, static_cast<Bytes>(slack * typical));
    if (rungs.empty() || next.seconds_ < rungs.back().seconds_) {
      while (!rungs.empty() && rungs.back().peak_ >= next.peak_) rungs.pop_back();
      rungs.push_back(std::move(next));
    }
    if (typical == 0) break;
  }
  return rungs;
}

const Timetable& Timetable::balanced(const std::vector<Timetable>& ladder) {
  const Timetable& tightest = ladder.front();
  const double price = kWorthOfMemory * tightest.gaps_->times.back() /
                       static_cast<double>(std::max<Bytes>(tightest.peak_, 1));
  return *std::ranges::min_element(ladder, {}, [&](const Timetable& rung) {
    return rung.seconds_ + (price * static_cast<double>(rung.peak_));
  });
}

double Timetable::span(const Trip& trip) const {
  return gaps_->times[trip.gap->needed] - gaps_->times[trip.gap->idle];
}

std::vector<Timetable::Trip*> Timetable::shortest_first() {
  std::vector<Trip*> order;
  for (Trip& trip : trips_) {
    if (trip.gap->is_optional && !trip.is_cancelled) order.push_back(&trip);
  }
  std::ranges::stable_sort(order, {}, [&](const Trip* trip) { return span(*trip); });
  return order;
}

bool Timetable::try_cancel(Trip& trip, Bytes cap) {
  const std::size_t begin = gaps_->after_release(trip.release);
  const std::size_t end = std::min(gaps_->after_fetch(trip.fetch), trip.gap->end);
  if (begin < end && levels_.highest(begin, end) + trip.gap->bytes > cap) return false;
  levels_.add(begin, end, trip.gap->bytes);
  return trip.is_cancelled = true;
}

// A trip that is no longer than its own copy cannot be hidden. The other short ones only load the
// link, so they leave half of the slack to the copies that remain.
void Timetable::cancel_short_trips(Bytes cap, Bytes slack) {
  for (Trip* trip : shortest_first()) {
    if (span(*trip) <= copy_seconds(*trip->gap, link_.fetch_rate)) {
      try_cancel(*trip, cap);
    } else if (!gaps_->spans_turn(*trip->gap) && span(*trip) <= kShortShare * gaps_->times.back()) {
      try_cancel(*trip, cap - (slack / 2));
    }
  }
}

// The trip that stores an activation has to stay for as long as a later one counts on its copy.
void Timetable::cancel_what_fits(Bytes cap) {
  std::map<ValueId, int> counts;
  for (const Trip& trip : trips_) counts[trip.gap->storage] += trip.is_cancelled ? 0 : 1;
  for (Trip* trip : shortest_first()) {
    int& count = counts[trip->gap->storage];
    if ((!trip->stores || count == 1) && try_cancel(*trip, cap)) --count;
  }
}

void Timetable::find_stores() {
  std::set<ValueId> stored;
  for (Trip& trip : trips_) {
    const Gap& gap = *trip.gap;
    trip.stores =
        !trip.is_cancelled && gap.kind != Gap::Kind::kWeight && stored.insert(gap.storage).second;
  }
}

// By trip: where its store has ended, if memory allows that no kernel waits.
std::vector<std::size_t> Timetable::hidden_releases() const {
  const std::vector<double>& times = gaps_->times;
  std::vector<std::size_t> releases;
  double busy_until = 0;
  for (const Trip& trip : trips_) {
    const Gap& gap = *trip.gap;
    std::size_t& release = releases.emplace_back(gap.idle);
    if (!trip.stores) continue;
    const std::size_t last =
        gap.idle <= gaps_->turn ? std::min(gap.needed, gaps_->turn) : gap.needed;
    busy_until = std::max(busy_until, times[gap.idle]) + copy_seconds(gap, link_.store_rate);
    busy_until = std::min(busy_until, times[last]);
    release = std::ranges::lower_bound(times, busy_until) - times.begin();
    release = std::clamp(release, gap.idle, last);
  }
  return releases;
}

// Each fetch starts as late as hides it. Those that are needed first have the first claim on the
// slack, and none overtakes another.
void Timetable::advance_fetches(Bytes cap, const std::vector<std::size_t>& releases) {
  const std::vector<double>& times = gaps_->times;
  std::vector<std::size_t> queue;
  for (std::size_t t = 0; t < trips_.size(); ++t) {
    if (!trips_[t].is_cancelled && trips_[t].gap->is_fetched) queue.push_back(t);
  }
  std::ranges::stable_sort(queue, {}, [&](std::size_t t) { return trips_[t].gap->needed; });
  std::vector<double> starts(trips_.size());
  double busy_from = times.back();
  for (const std::size_t t : queue | std::views::reverse) {
    const Gap& gap = *trips_[t].gap;
    busy_from = std::min(busy_from, times[gap.needed]) - copy_seconds(gap, link_.fetch_rate);
    if (gap.needed >= gaps_->turn) busy_from = std::max(busy_from, times[gaps_->turn]);
    starts[t] = busy_from;
  }

  // Where the link is the limit, running further ahead than this gains nothing.
  const auto most_ahead = static_cast<Bytes>(kSlacks.back()) * typical_bytes(*gaps_);
  Bytes ahead = 0;
  std::size_t earliest = 0;
  auto oldest = queue.begin();
  for (const std::size_t t : queue) {
    Trip& trip = trips_[t];
    const Gap& gap = *trip.gap;
    for (; ahead > most_ahead; ++oldest) {
      earliest = std::max(earliest, trips_[*oldest].gap->needed);
      ahead -= trips_[*oldest].gap->bytes;
    }
    ahead += gap.bytes;
    if (gap.needed >= gaps_->turn) earliest = std::max(earliest, gaps_->turn);
    const std::size_t first = std::max(earliest, releases[t]);
    while (trip.fetch > first && times[trip.fetch] > starts[t] &&
           levels_.at(gaps_->after_fetch(trip.fetch - 1)) + gap.bytes <= cap) {
      --trip.fetch;
    }
    levels_.add(gaps_->after_fetch(trip.fetch), gaps_->after_fetch(gap.needed), gap.bytes);
    // One that is held back by its own store does not hold back the others.
    if (trip.fetch > releases[t]) earliest = trip.fetch;
  }
}

void Timetable::delay_releases(Bytes cap, const std::vector<std::size_t>& releases) {
  for (std::size_t t = 0; t < trips_.size(); ++t) {
    Trip& trip = trips_[t];
    if (!trip.stores) continue;
    const Gap& gap = *trip.gap;
    while (trip.release < std::min(releases[t], trip.fetch) &&
           gaps_->after_release(trip.release) < gap.end &&
           levels_.at(gaps_->after_release(trip.release)) + gap.bytes <= cap) {
      ++trip.release;
    }
    levels_.add(gaps_->after_release(gap.idle), gaps_->after_release(trip.release), gap.bytes);
  }
}

void Timetable::finish() {
  std::vector<LinkTask> tasks;
  for (const auto& [gap, release, fetch, stores, is_cancelled] : trips_) {
    if (is_cancelled) continue;
    if (stores) tasks.push_back({false, gap->copied, gap->idle, release});
    if (gap->is_fetched) tasks.push_back({true, gap->copied, fetch, gap->needed});
  }
  peak_ = levels_.peak();
  seconds_ = link_seconds(link_, gaps_->times, tasks);
}

std::vector<Transfer> Timetable::transfers() const {
  std::vector<Transfer> transfers;
  for (const auto& [gap, release, fetch, stores, is_cancelled] : trips_) {
    const std::size_t back = gap->kind == Gap::Kind::kGradient ? gaps_->times.size() - 1 : fetch;
    if (!is_cancelled) transfers.push_back({gap->storage, gap->idle, release, back});
  }
  return transfers;
}

// It stops at the first trip that has to remain, so that a larger budget keeps all that a smaller
// one does.
Timetable Timetable::thinned(Bytes budget) const {
  Timetable thinner = *this;
  for (Trip& trip : thinner.trips_ | std::views::reverse) {
    if (trip.is_cancelled || !trip.gap->is_optional) continue;
    if (!thinner.try_cancel(trip, budget)) break;
  }
  thinner.finish();
  return thinner;
}

}  // namespace lowtide
