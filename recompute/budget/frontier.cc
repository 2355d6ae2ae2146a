#include "recompute/budget/frontier.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "recompute/budget/edits.h"
#include "recompute/budget/exact_search.h"
#include "recompute/budget/polish.h"
#include "recompute/budget/reorder.h"
#include "recompute/budget/repair.h"

namespace lowtide::budget {
namespace {

// A coarse member aims this far below the one above. Near the floor the steps shrink, down to the
// last.
constexpr double kCoarseStep = 0.3;
constexpr double kLastStep = 0.005;
// Halving ends once two neighbours are this close, as a share of their time or of their peak.
constexpr double kTimeResolution = 1.0 / 4096;
constexpr double kPeakResolution = 1.0 / 2048;
constexpr int kMaxReorders = 64;

// Limits in steps of search. Those for the coarse members, and for the halving after it, bound one
// call.
std::int64_t coarse_steps(const Model& model) {
  return std::max<std::int64_t>(2'400'000, std::int64_t{320} * model.end);
}

std::int64_t total_steps(const Model& model) {
  return coarse_steps(model) * 3 / 2;
}

std::int64_t repair_steps(const Model& model) {
  return coarse_steps(model) / 6;
}

std::int64_t polish_steps(const Model& model) {
  return 60'000 + std::int64_t{2} * model.end;
}

Bytes lowered(Bytes peak, double share) {
  return peak - std::max<Bytes>(1, std::llround(static_cast<double>(peak) * share));
}

// Lowers the peak to `aim`, or as far as it goes. Aiming too low leaves many needless repeats, so
// a miss is tried again with the peak that it reached.
Timeline approach(Timeline timeline, Bytes aim, Ticks max_ticks) {
  const std::int64_t steps = repair_steps(timeline.model());
  const std::size_t mark = timeline.mark();
  if (Repair(timeline, aim).run(max_ticks, steps)) return timeline;
  Timeline missed = timeline;
  timeline.undo(mark);
  if (Repair(timeline, missed.peak()).run(missed.ticks(), steps)) return timeline;
  return missed;
}

// Rebuilds each buffer that must be recomputed, from what is nearest to it.
void meet_demands(Timeline& timeline) {
  const Model& model = timeline.model();
  Rebuilder rebuilder(timeline);
  for (TaskId t = model.turn - 1; t >= 0 && !timeline.meets_demands(); --t) {
    for (const BufferId b : model.tasks[t].writes) {
      if (model.buffers[b].recomputed &&
          timeline.around(b, timeline.next(model.turn)).later.reads) {
        apply(timeline, rebuilder.through(b, model.turn, [](TaskId) { return false; }));
      }
    }
  }
}

}  // namespace

Frontier::Frontier(const Problem& problem, Measure measure, std::function<void()> poll)
    : model_(problem), measure_(std::move(measure)), effort_(std::move(poll)) {}

Solution Frontier::finish(Timeline& timeline) const {
  Solution solution{.sequence = timeline.sequence()};
  const Measured measured = measure_ ? measure_(solution.sequence) : Measured{timeline.peak()};
  solution.peak = measured.peak;
  solution.seconds = model_.seconds_of(solution.sequence) + measured.added_seconds;
  return solution;
}

const Solution& Frontier::fastest() {
  if (coarse_.empty()) {
    Timeline timeline(model_, model_.given_order(), effort_);
    meet_demands(timeline);
    coarse_.push_back(finish(timeline));
  }
  return coarse_.front();
}

const Solution& Frontier::smallest() {
  fastest();
  while (!complete_) add_members();
  return coarse_.back();
}

const Solution* Frontier::fit(Bytes budget) {
  if (fastest().peak <= budget) return &fastest();
  while (coarse_.back().peak > budget && !complete_) add_members();
  const auto below =
      std::ranges::find_if(coarse_, [&](const Solution& member) { return member.peak <= budget; });
  if (below == coarse_.end()) return nullptr;
  return exact_ ? &*below : &refine(budget, *below, *std::prev(below));
}

bool Frontier::is_worthwhile(const Solution& from, const Solution& to) const {
  const auto ticks = [&](const Solution& s) {
    return static_cast<double>(model_.ticks_of(s.sequence));
  };
  const double shrink = static_cast<double>(from.peak - model_.fixed) /
                        static_cast<double>(std::max<Bytes>(to.peak - model_.fixed, 1));
  return to.peak < from.peak && ticks(to) <= kMaxSlowdown * ticks(coarse_.front()) &&
         std::log(ticks(to) / ticks(from)) <= kMaxExchangeRate * std::log(shrink);
}

void Frontier::add_members() {
  if (!cuts_) {
    if (add_exact_members()) return;
    Timeline timeline(model_, fastest().sequence, effort_);
    for (int i = 0; i < kMaxReorders && reorder_at_peak(timeline);) ++i;
    Solution reordered = finish(timeline);
    reordered_ = reordered.sequence;
    cuts_.emplace(timeline);
    if (reordered.peak < fastest().peak && reordered.seconds >= fastest().seconds) {
      coarse_.push_back(std::move(reordered));
    }
    return;
  }
  const Solution& above = coarse_.back();
  const Bytes target = model_.fixed + lowered(above.peak - model_.fixed, kCoarseStep);
  Solution next = solve({target, model_.ticks_of(above.sequence), above.steps}, above);
  if (next.peak <= target && next.steps < coarse_steps(model_) && next.seconds >= above.seconds &&
      is_worthwhile(above, next)) {
    coarse_.push_back(std::move(next));
  } else {
    add_last_members(std::move(next));
  }
}

bool Frontier::add_exact_members() {
  const std::optional<std::vector<Sequence>> front = search_exactly(model_, effort_);
  if (!front) return false;
  std::vector<Solution> found;
  for (const Sequence& sequence : *front) {
    Timeline timeline(model_, sequence, effort_);
    found.push_back(finish(timeline));
  }
  std::size_t count = coarse_.size();
  for (Solution& next : found) {
    if (next.peak >= coarse_.back().peak || next.seconds < coarse_.back().seconds) continue;
    coarse_.push_back(std::move(next));
    if (is_worthwhile(coarse_[count - 1], coarse_.back())) count = coarse_.size();
  }
  coarse_.resize(count);
  return complete_ = exact_ = true;
}

// Near the floor a later solution may beat an earlier one in both ways, so these come all at once.
void Frontier::add_last_members(Solution first) {
  const Solution& above = coarse_.back();
  const Ticks min_ticks = model_.ticks_of(above.sequence);
  std::vector<Solution> found;
  const auto append = [&](Solution next) {
    while (!found.empty() && found.back().seconds >= next.seconds) found.pop_back();
    found.push_back(std::move(next));
  };
  const auto admit = [&](Solution next) {
    if (next.seconds < above.seconds ||
        !is_worthwhile(found.empty() ? above : found.back(), next)) {
      return false;
    }
    append(std::move(next));
    return true;
  };
  std::int64_t steps = first.steps;
  admit(std::move(first));
  for (double step = kCoarseStep / 3; step >= kLastStep && steps < coarse_steps(model_);) {
    const Solution& lowest = found.empty() ? above : found.back();
    const Bytes target = model_.fixed + lowered(lowest.peak - model_.fixed, step);
    Solution next = solve({target, min_ticks, steps}, lowest);
    steps = next.steps;
    if (next.peak >= lowest.peak) break;
    if (!admit(std::move(next)) || found.back().peak > target) step /= 4;
  }
  if (!found.empty() && steps < coarse_steps(model_)) {
    // Now that the floor is known, it can be approached afresh.
    Solution again = solve({found.back().peak, min_ticks, steps}, above, &found.back());
    steps = again.steps;
    if (again.peak <= found.back().peak && above.seconds <= again.seconds &&
        again.seconds < found.back().seconds) {
      append(std::move(again));
    }
  }
  for (Solution& member : found) {
    member.steps = std::min(steps, coarse_steps(model_));
    coarse_.push_back(std::move(member));
  }
  complete_ = true;
}

// The more time goes into repeats, the less a small difference matters, and the more it costs to
// find.
bool Frontier::are_alike(const Solution& slower, const Solution& faster) const {
  if (slower.seconds <= faster.seconds * (1 + kTimeResolution)) return true;
  const double overhead = faster.seconds / coarse_.front().seconds - 1;
  return slower.seconds <= faster.seconds * (1 + overhead * overhead / 64);
}

const Solution& Frontier::refine(Bytes budget, const Solution& below, const Solution& above) {
  const Solution* low = &below;
  const Solution* high = &above;
  Bytes first = low->peak;  // The budgets that are still together: [first, last).
  Bytes last = high->peak;
  std::int64_t steps = low->steps;
  while (first < lowered(last, kPeakResolution) && !are_alike(*low, *high) &&
         steps < total_steps(model_)) {
    const Bytes target = first + (last - first) / 2;
    auto entry = middles_.find({first, last});
    if (entry == middles_.end()) {
      Solution found = solve({target, model_.ticks_of(high->sequence), steps}, *high, low);
      Middle middle{.steps = found.steps};
      if (low->peak <= found.peak && found.peak <= target && high->seconds <= found.seconds &&
          found.seconds < low->seconds) {
        middle.solution = std::move(found);
      }
      entry = middles_.emplace(std::pair(first, last), std::move(middle)).first;
    }
    steps = entry->second.steps;
    const Solution& middle = entry->second.solution ? *entry->second.solution : *low;
    if (budget >= target) {
      low = &middle;
      first = target;
    } else if (budget >= middle.peak) {
      return middle;
    } else {
      high = &middle;
      last = middle.peak;
    }
  }
  return *low;
}

// Starts from each neighbour and from the cuts, and polishes the best of the three.
Solution Frontier::solve(const Goal& goal, const Solution& above, const Solution* below) {
  const std::int64_t spent = effort_.spent();
  const Bytes target = goal.target;
  const Ticks min_ticks = goal.min_ticks;
  const Ticks max_ticks = below != nullptr ? 2 * model_.ticks_of(below->sequence)
                                           : kMaxSlowdown * model_.ticks_of(fastest().sequence);
  std::optional<Timeline> best;
  Bytes aim = target;
  const auto rank = [&](Timeline& timeline) {
    return std::pair(std::max(timeline.peak(), aim), timeline.ticks());
  };
  const auto consider = [&](Timeline start) {
    Timeline timeline = approach(std::move(start), aim, max_ticks);
    relax(timeline, std::max(timeline.peak(), aim), min_ticks, polish_steps(model_));
    if (!best || (timeline.ticks() >= min_ticks && rank(timeline) < rank(*best))) {
      best.emplace(std::move(timeline));
    }
  };

  Timeline from_above(model_, above.sequence, effort_);
  // Where the model is off, it is likely to be off by as much as for the neighbour.
  aim -= above.peak - from_above.peak();
  consider(std::move(from_above));
  if (below != nullptr) consider(Timeline(model_, below->sequence, effort_));
  // As the steps run out, the rest go into reaching a lower peak and not into the last bit of time.
  bool seeds_compete = above.seeds_compete && goal.steps < coarse_steps(model_) / 3;
  if (seeds_compete) {
    Timeline seeded(model_, reordered_, effort_);
    cuts_->seed(seeded, aim);
    seeds_compete = seeded.peak() < aim + aim / 2;
    consider(std::move(seeded));
  }
  if (goal.steps < coarse_steps(model_) * 3 / 4) {
    polish(*best, std::max(best->peak(), aim), min_ticks, polish_steps(model_));
  }

  Solution solution = finish(*best);
  for (int i = 0; i < 3 && best->peak() <= aim && solution.peak > target; ++i) {
    aim = best->peak() - (solution.peak - target);
    Repair(*best, aim).run(max_ticks, repair_steps(model_));
    solution = finish(*best);
  }
  solution.steps = goal.steps + effort_.spent() - spent;
  solution.seeds_compete = seeds_compete;
  return solution;
}

}  // namespace lowtide::budget
