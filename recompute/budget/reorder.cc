#include "recompute/budget/reorder.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

namespace lowtide::budget {
namespace {

// How many runs on each side of the peak are tried.
constexpr int kWindow = 12;

// Whether two runs, `early` before `late`, must stay in that order.
bool is_bound(const Timeline& timeline, RunId early, RunId late) {
  const TaskId a = timeline.task(early);
  const TaskId b = timeline.task(late);
  if (a == b) return true;
  if (!timeline.is_repeat(early) && !timeline.is_repeat(late) && std::abs(a - b) > kReorderReach) {
    return true;
  }
  const auto needs = [&](TaskId task, TaskId other) {
    return std::ranges::count(timeline.model().needs[task], other) > 0;
  };
  return needs(b, a) || needs(a, b);
}

// The runs on one side of the peak, nearest first, as far as a marker.
std::vector<RunId> side_of(const Timeline& timeline, RunId peak, bool later) {
  std::vector<RunId> runs;
  for (RunId run = peak; std::ssize(runs) <= kWindow;
       run = later ? timeline.next(run) : timeline.previous(run)) {
    if (run == kAbsent || run == timeline.turn() || run == timeline.model().end) break;
    runs.push_back(run);
  }
  return runs;
}

// Moves side[pick] past the peak, side[0], along with the runs in between that it is bound to.
// Returns false, having moved nothing, if the peak is one of them.
bool hop(Timeline& timeline, const std::vector<RunId>& side, int pick, bool later) {
  std::vector<RunId> group = {side[pick]};
  for (int i = pick - 1; i >= 0; --i) {
    const auto bound = [&](RunId member) {
      return later ? is_bound(timeline, side[i], member) : is_bound(timeline, member, side[i]);
    };
    if (std::ranges::none_of(group, bound)) continue;
    if (i == 0) return false;
    group.push_back(side[i]);
  }
  if (later) std::ranges::reverse(group);
  const RunId before = later ? side[0] : timeline.next(side[0]);
  for (const RunId run : group) timeline.move(run, before);
  return true;
}

}  // namespace

bool reorder_at_peak(Timeline& timeline) {
  const RunId peak = timeline.peak_run();
  const Bytes level = timeline.peak();
  const std::size_t mark = timeline.mark();
  for (const bool later : {true, false}) {
    const std::vector<RunId> side = side_of(timeline, peak, later);
    timeline.effort().spend(kWindow);
    for (int pick = 1; pick < std::ssize(side); ++pick) {
      if (!hop(timeline, side, pick, later)) continue;
      const auto [first, last] =
          std::ranges::minmax_element(side.begin(), side.begin() + pick + 1,
                                      [&](RunId a, RunId b) { return timeline.precedes(a, b); });
      if (timeline.highest(*first, *last) < level && timeline.peak() <= level &&
          timeline.meets_demands()) {
        return true;
      }
      timeline.undo(mark);
    }
  }
  return false;
}

}  // namespace lowtide::budget
