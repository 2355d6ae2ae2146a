#include "recompute/segments/segment_choice.h"

#include <algorithm>
#include <utility>

namespace lowtide {
namespace {

// Sums that differ by less than the limit over this are merged, in favour of the faster.
constexpr Bytes kResolution = 1024;
// The smallest step may take this fraction more memory, if that makes it faster.
constexpr Bytes kSmallestSlack = 200;
// It gives up at most this fraction of its saving, which a fixed workspace may dwarf.
constexpr Bytes kSavingSlack = 20;

// A checkpointed group is offered with its members planned for this many limits.
constexpr Bytes kLimitsPerGroup = 6;

using Segments = std::span<const SegmentRecord>;

// One way to get past the next segment, or past the group that begins with it.
struct Move {
  StepCost cost;  // Above what is held before it.
  std::vector<std::size_t> options;
  bool checkpoints = false;
};
using Moves = std::vector<std::vector<Move>>;  // By the segment that they begin with.

struct State {
  Bytes held = 0;
  double seconds = 0;
  const Move* move = nullptr;  // That led here, from that state of the front where it began.
  std::size_t before = 0;
};

// The states that no other beats in both ways. The smallest sum always stays, so that a feasible
// limit remains so.
std::vector<State> pareto_front(std::vector<State> states, Bytes grain) {
  std::ranges::stable_sort(states, {}, [](const State& s) { return std::pair(s.held, s.seconds); });
  std::vector<State> front;
  for (const State& state : states) {
    if (!front.empty() && state.seconds >= front.back().seconds) continue;
    if (front.size() > 1 && state.held / grain == front.back().held / grain) front.pop_back();
    front.push_back(state);
  }
  return front;
}

// A smaller sum never harms a later segment, so the least one at each position decides this.
bool is_feasible(const Moves& moves, Bytes limit, Bytes held) {
  std::vector<Bytes> least(moves.size() + 1, kUnlimitedBytes);
  least.front() = held;
  for (std::size_t i = 0; i < moves.size(); ++i) {
    for (const Move& move : moves[i]) {
      if (least[i] > limit - move.cost.peak) continue;
      Bytes& next = least[i + move.options.size()];
      next = std::min(next, least[i] + move.cost.held);
    }
  }
  return least.back() != kUnlimitedBytes;
}

Bytes lowest_limit(const Moves& moves, Bytes held, Bytes floor, Bytes feasible) {
  while (floor < feasible) {
    const Bytes middle = floor + ((feasible - floor) / 2);
    if (is_feasible(moves, middle, held)) {
      feasible = middle;
    } else {
      floor = middle + 1;
    }
  }
  return feasible;
}

// The limit must be feasible. The peak and the time are left to the caller.
SegmentChoices fastest_within(const Moves& moves, Bytes limit, Bytes held) {
  std::vector<std::vector<State>> fronts(moves.size() + 1);
  fronts.front() = {State{.held = held}};
  for (std::size_t i = 0; i < moves.size(); ++i) {
    for (const Move& move : moves[i]) {
      for (std::size_t s = 0; s < fronts[i].size() && fronts[i][s].held <= limit - move.cost.peak;
           ++s) {
        const State& from = fronts[i][s];
        fronts[i + move.options.size()].push_back(
            {from.held + move.cost.held, from.seconds + move.cost.seconds, &move, s});
      }
    }
    fronts[i + 1] = pareto_front(std::move(fronts[i + 1]), (limit / kResolution) + 1);
  }
  SegmentChoices choices{std::vector<std::size_t>(moves.size()), std::vector<bool>(moves.size())};
  const State* state = &fronts.back().back();
  for (std::size_t at = moves.size(); at > 0; state = &fronts[at][state->before]) {
    at -= state->move->options.size();
    std::ranges::copy(state->move->options,
                      choices.options.begin() + static_cast<std::ptrdiff_t>(at));
    choices.checkpoints[at] = state->move->checkpoints;
  }
  return choices;
}

// With `reruns`, the segments are one group, and the costs have its second forward pass.
Moves single_moves(Segments segments, bool reruns) {
  Moves moves(segments.size());
  for (std::size_t i = 0; i < segments.size(); ++i) {
    for (std::size_t k = 0; k < segments[i].options.all.size(); ++k) {
      const Footprint& option = segments[i].options.all[k];
      const StepCost rerun = reruns ? rerun_cost(segments, i, option) : StepCost();
      const StepCost cost{std::max(segments[i].peak_of(option), rerun.peak),
                          segments[i].held_by(option), option.seconds + rerun.seconds};
      moves[i].push_back({cost, {k}});
    }
  }
  return moves;
}

// What its members stash is gone while later segments run, so only their peak and time compete.
void add_checkpoints(Segments group, std::vector<Move>& moves) {
  const auto as_move = [&](SegmentChoices choices) {
    choices.checkpoints.front() = true;
    return Move{cost_of(group, choices.of(group)), std::move(choices.options), true};
  };
  SegmentChoices leanest{{}, std::vector<bool>(group.size())};
  for (const SegmentRecord& member : group) leanest.options.push_back(member.options.leanest);
  moves.push_back(as_move(leanest));
  moves.push_back(as_move({std::vector<std::size_t>(group.size()), leanest.checkpoints}));
  const Moves inner = single_moves(group, /*reruns=*/true);
  const Bytes high = moves.back().cost.peak;
  const Bytes low = lowest_limit(inner, 0, 0, high);
  for (Bytes k = 0; k < kLimitsPerGroup; ++k) {
    Move move = as_move(fastest_within(inner, low + ((high - low) * k / kLimitsPerGroup), 0));
    if (move.options != moves.back().options) moves.push_back(std::move(move));
  }
}

SegmentChoices priced(Segments segments, SegmentChoices choices, Bytes held, Bytes floor) {
  const StepCost cost = cost_of(segments, choices.of(segments), held);
  choices.peak = std::max(cost.peak, floor);
  choices.seconds = cost.seconds;
  return choices;
}

}  // namespace

std::vector<SegmentChoice> SegmentChoices::of(Segments segments) const {
  std::vector<SegmentChoice> choices;
  choices.reserve(segments.size());
  for (std::size_t i = 0; i < segments.size(); ++i)
    choices.push_back({segments[i].options.all[options[i]], checkpoints[i]});
  return choices;
}

SegmentChoices choose_options(Segments segments, Goal goal, Bytes held, Bytes floor) {
  SegmentChoices preferred{.options = std::vector<std::size_t>(segments.size()),
                           .is_preferred = true};
  for (const SegmentRecord& segment : segments)
    preferred.checkpoints.push_back(segment.group.size > 0 && segment.group.is_preferred);
  preferred = priced(segments, std::move(preferred), held, floor);
  if (preferred.peak <= goal.allowance()) return preferred;

  Moves moves = single_moves(segments, /*reruns=*/false);
  for (std::size_t i = 0; i < segments.size(); ++i) {
    if (segments[i].group.size == 0) continue;
    if (segments[i].group.is_preferred) moves[i].clear();
    add_checkpoints(segments.subspan(i, segments[i].group.size), moves[i]);
  }
  Bytes limit = goal.allowance();
  if (limit < floor || !is_feasible(moves, limit, held)) {
    limit = lowest_limit(moves, held, floor, preferred.peak);
    if (goal.is_smallest())
      limit += std::min(limit / kSmallestSlack,
                        std::max<Bytes>(preferred.peak - limit, 0) / kSavingSlack);
  }
  return priced(segments, fastest_within(moves, limit, held), held, floor);
}

std::vector<SegmentChoices> segment_curve(const StepTrace& trace, int points) {
  const auto within = [&](Goal goal) { return choose_options(trace.segments, goal, 0, trace.gap); };
  std::vector<SegmentChoices> curve = {within(Goal::smallest())};
  const Bytes low = curve.front().peak;
  const Bytes range = std::max<Bytes>(within(Goal()).peak - low, 0);
  const Bytes gaps = points - 1;
  for (Bytes i = 1; i <= gaps; ++i) {
    SegmentChoices next = within(Goal::fit(low + (range / gaps * i) + (range % gaps * i / gaps)));
    if (next.peak > curve.back().peak && next.seconds < curve.back().seconds)
      curve.push_back(std::move(next));
  }
  return curve;
}

}  // namespace lowtide
