#include "recompute/budget/polish.h"

#include <algorithm>
#include <map>
#include <vector>

#include "recompute/budget/edits.h"
#include "recompute/budget/reorder.h"
#include "recompute/budget/repair.h"

namespace lowtide::budget {
namespace {

// The most offers that one trade chooses from, and the most peaks that it lowers.
constexpr int kShortlist = 32;
constexpr int kMaxPeaks = 6;
// Holding a buffer changes the offers of tasks up to this far from its writer.
constexpr int kNeighbourhood = 16;
constexpr int kShortChain = 6;

// What removing a repeat would do.
struct Refund {
  RunId repeat;
  Ticks saved;
  Bytes rise;  // Of the peak.

  [[nodiscard]] double price() const {
    return static_cast<double>(saved) / static_cast<double>(std::max<Bytes>(rise, 1));
  }
};

class Polisher {
 public:
  Polisher(Timeline& timeline, Bytes target, Ticks min_ticks, std::int64_t max_steps)
      : timeline_(timeline),
        model_(timeline.model()),
        target_(target),
        min_ticks_(min_ticks),
        repair_(timeline, target),
        deadline_(timeline.effort().spent() + max_steps) {}

  void relax() {
    survey();
    const Bytes slack = target_ - timeline_.peak();
    for (const Refund& refund : refunds_) {
      if (refund.rise <= slack) try_remove(refund.repeat);
    }
  }

  void polish() {
    for (bool improved = true; improved && has_time();) {
      const Ticks before = timeline_.ticks();
      for (int i = 0; i < kMaxPeaks && reorder_at_peak(timeline_);) ++i;
      relax();
      offers_.clear();
      trade_offers();
      for (const Refund& refund : refunds_) {
        if (has_time() && timeline_.contains(refund.repeat)) trade_repeat(refund);
      }
      improved = timeline_.ticks() < before;
    }
  }

 private:
  [[nodiscard]] bool has_time() const {
    return timeline_.effort().spent() < deadline_ && timeline_.ticks() > min_ticks_;
  }

  void survey() {
    refunds_.clear();
    const Bytes peak = timeline_.peak();
    const Ticks ticks = timeline_.ticks();
    const std::size_t mark = timeline_.mark();
    for (const RunId repeat : timeline_.repeats()) {
      // Following each link of a long chain back to its start would take quadratic time.
      if (!remove_repeat(timeline_, repeat, {.max_edits = kShortChain}) &&
          timeline_.peak() <= target_ && timeline_.effort().spent() < deadline_) {
        timeline_.undo(mark);
        remove_repeat(timeline_, repeat);
      }
      if (timeline_.meets_demands()) {
        refunds_.push_back({repeat, ticks - timeline_.ticks(), timeline_.peak() - peak});
      }
      timeline_.undo(mark);
    }
    std::ranges::sort(refunds_, [&](const Refund& a, const Refund& b) {
      return a.price() != b.price() ? a.price() > b.price()
                                    : timeline_.precedes(a.repeat, b.repeat);
    });
  }

  // Keeps the edits since `mark` if they fit and take less than `ticks`.
  bool conclude(std::size_t mark, Ticks ticks) {
    if (min_ticks_ <= timeline_.ticks() && timeline_.ticks() < ticks && timeline_.meets_demands() &&
        timeline_.peak() <= target_) {
      return true;
    }
    timeline_.undo(mark);
    return false;
  }

  bool try_remove(RunId repeat) {
    if (!timeline_.contains(repeat)) return false;
    const std::size_t mark = timeline_.mark();
    const Ticks ticks = timeline_.ticks();
    remove_repeat(timeline_, repeat);
    return conclude(mark, ticks);
  }

  const std::vector<Offer>& offers_at(RunId at) {
    const auto [entry, added] = offers_.try_emplace(at);
    if (added) entry->second = repair_.offers(at);
    return entry->second;
  }

  // Drops one more buffer, and spends the room on removing repeats.
  void trade_offers() {
    const RunId at = timeline_.peak_run();
    const std::vector<Offer>& offers = offers_at(at);
    for (std::size_t i = 0; i < offers.size() && i < 4 * std::size_t{kShortlist}; ++i) {
      if (!has_time() || !timeline_.contains(at)) return;
      const Offer& offer = offers[i];
      Bytes room = target_ - timeline_.peak() + offer.gain;
      Ticks saved = 0;
      std::vector<RunId> chosen;
      for (const Refund& refund : refunds_) {
        if (refund.rise <= 0 || refund.rise > room || !timeline_.contains(refund.repeat)) continue;
        room -= refund.rise;
        saved += refund.saved;
        chosen.push_back(refund.repeat);
      }
      timeline_.effort().spend(std::ssize(refunds_) / 32);
      const std::size_t mark = timeline_.mark();
      const Ticks ticks = timeline_.ticks();
      if (saved <= offer.cost || !repair_.drop(offer.buffer, at)) continue;
      for (const RunId repeat : chosen) try_remove(repeat);
      conclude(mark, ticks);
    }
  }

  // Removes a repeat for which there is no room, and makes the room in some other way.
  void trade_repeat(const Refund& refund) {
    const std::size_t mark = timeline_.mark();
    const Ticks ticks = timeline_.ticks();
    const TaskId task = timeline_.task(refund.repeat);
    remove_repeat(timeline_, refund.repeat, {.postpone = true});
    for (int i = 0; i < kMaxPeaks && timeline_.peak() > target_; ++i) {
      const RunId at = timeline_.peak_run();
      std::vector<Offer> offers = shortlist(at, task, ticks);
      if (repair_.lower(at, offers, ticks - 1, kShortlist) == 0) break;
    }
    conclude(mark, ticks);
  }

  // The offers at `at` that could end below `ticks`, other than to drop what `task` makes again.
  std::vector<Offer> shortlist(RunId at, TaskId task, Ticks ticks) {
    const Ticks allowance = ticks - timeline_.ticks();
    std::vector<Offer> chosen;
    const auto is_near = [&](TaskId other) { return std::abs(other - task) <= kNeighbourhood; };
    for (const Offer& offer : offers_at(at)) {
      if (std::ssize(chosen) == kShortlist) break;
      if (offer.cost < allowance && !is_near(model_.writer[offer.buffer])) chosen.push_back(offer);
    }
    for (TaskId t = std::max(task - kNeighbourhood, 0); t < model_.end && is_near(t); ++t) {
      if (t == task || model_.ticks[t] >= allowance) continue;
      for (const BufferId b : model_.tasks[t].writes) {
        if (!model_.rebuildable[b]) continue;
        const std::optional<Offer> offer = repair_.offer(b, at);
        if (offer && offer->cost < allowance) chosen.push_back(*offer);
      }
    }
    timeline_.effort().spend(kNeighbourhood / 2);
    sort_offers(chosen);

    // Even fractions of these offers may cost too much.
    Bytes excess = timeline_.peak() - target_;
    double cost = 0;
    for (const Offer& offer : chosen) {
      cost += offer.price * static_cast<double>(std::min(offer.gain, excess));
      excess -= std::min(offer.gain, excess);
    }
    if (excess > 0 || cost >= static_cast<double>(allowance)) chosen.clear();
    return chosen;
  }

  Timeline& timeline_;
  const Model& model_;
  Bytes target_;
  Ticks min_ticks_;
  Repair repair_;
  std::int64_t deadline_;
  std::vector<Refund> refunds_;                 // Best first.
  std::map<RunId, std::vector<Offer>> offers_;  // They go stale, and are checked before use.
};

}  // namespace

void relax(Timeline& timeline, Bytes target, Ticks min_ticks, std::int64_t max_steps) {
  Polisher(timeline, target, min_ticks, max_steps).relax();
}

void polish(Timeline& timeline, Bytes target, Ticks min_ticks, std::int64_t max_steps) {
  Polisher(timeline, target, min_ticks, max_steps).polish();
}

}  // namespace lowtide::budget
