#include "recompute/budget/timeline.h"

#include <gtest/gtest.h>

#include "core/error.h"
#include "recompute/budget/edits.h"
#include "recompute/budget/min_cut.h"
#include "recompute/budget/reorder.h"
#include "tests/cpp/budget/naive.h"

namespace lowtide::budget::test {
namespace {

std::vector<RunId> runs_of(const Timeline& timeline) {
  std::vector<RunId> runs;
  for (RunId run = timeline.model().end; run != kAbsent; run = timeline.previous(run)) {
    runs.insert(runs.begin(), run);
  }
  return runs;
}

void expect_naive_levels(const Problem& problem, Timeline& timeline) {
  const Sequence sequence = timeline.sequence();
  ASSERT_TRUE(is_valid(problem, sequence));
  std::vector<Bytes> levels;
  for (const RunId run : runs_of(timeline)) levels.push_back(timeline.level(run));
  ASSERT_EQ(levels, naive_levels(problem, sequence));
  ASSERT_EQ(timeline.peak(), std::ranges::max(levels));
  ASSERT_EQ(timeline.level(timeline.peak_run()), timeline.peak());
  ASSERT_EQ(timeline.ticks(), timeline.model().ticks_of(sequence));
  ASSERT_EQ(timeline.meets_demands(), meets_demands(problem, sequence));
}

void edit_at_random(Timeline& timeline, Dice& dice) {
  const std::vector<RunId> runs = runs_of(timeline);
  const RunId run = runs[dice.below(static_cast<int>(runs.size()))];
  const std::vector<BufferId> crossing = timeline.droppable(run);
  if (dice.one_in(5)) {
    reorder_at_peak(timeline);
  } else if (timeline.is_repeat(run) && dice.one_in(2)) {
    remove_repeat(timeline, run, {.postpone = dice.one_in(2)});
  } else if (!crossing.empty()) {
    const BufferId buffer = crossing[dice.below(static_cast<int>(crossing.size()))];
    const auto redo = [&](TaskId) { return dice.one_in(2); };
    apply(timeline, Rebuilder(timeline).through(buffer, run, redo));
  }
}

TEST(Timeline, FollowsANaiveSimulationThroughEditsAndUndoing) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_problem(24, seed, true);
    const Model model(problem);
    Effort effort({});
    Timeline timeline(model, model.given_order(), effort);
    Dice dice(seed);
    for (int round = 0; round < 25; ++round) {
      const Sequence before = timeline.sequence();
      const std::size_t mark = timeline.mark();
      for (int i = 0; i < 3; ++i) edit_at_random(timeline, dice);
      if (dice.one_in(3)) {
        timeline.undo(mark);
        ASSERT_EQ(timeline.sequence(), before);
      }
      ASSERT_NO_FATAL_FAILURE(expect_naive_levels(problem, timeline));
    }
  }
}

TEST(Timeline, MakesRoomForAnyNumberOfRunsInOnePlace) {
  Problem problem = random_problem(8, 1, false);
  problem.tasks[0].repeatable = true;
  const Model model(problem);
  Effort effort({});
  Timeline timeline(model, model.given_order(), effort);
  for (int i = 0; i < 300; ++i) timeline.insert(0, model.turn + 1);
  expect_naive_levels(problem, timeline);
  timeline.undo(0);
  EXPECT_EQ(timeline.sequence(), model.given_order());
}

TEST(Model, RefusesAMalformedProblem) {
  const auto expect_refused = [](const auto& spoil) {
    Problem problem = random_problem(8, 1, false);
    spoil(problem);
    EXPECT_THROW(Model{problem}, Error);
  };
  expect_refused([](Problem& p) { p.turn = 100; });
  expect_refused([](Problem& p) { p.tasks[0].reads = p.tasks[1].writes; });
  expect_refused([](Problem& p) { p.tasks[1].writes = p.tasks[0].writes; });
  expect_refused([](Problem& p) { p.tasks[0].writes = {100}; });
  expect_refused([](Problem& p) { p.tasks[0].seconds = -1; });
  expect_refused([](Problem& p) { p.buffers[0].bytes = -1; });
}

TEST(FlowNetwork, FindsTheCheapestOfAllCuts) {
  constexpr int kVertices = 9;
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    FlowNetwork network;
    std::vector<int> drains;
    for (int v = 0; v < kVertices; ++v) {
      drains.push_back(v < 2 ? 0 : dice.below(12));
      network.add_vertex(drains.back());
    }
    std::vector<std::tuple<int, int, int>> edges;
    for (int e = 0; e < 20; ++e) {
      edges.push_back({dice.below(kVertices), dice.below(kVertices), dice.below(20)});
      std::apply([&](auto... edge) { network.add_edge(edge...); }, edges.back());
    }
    const auto cost = [&](int side) {
      int total = 0;
      for (int v = 0; v < kVertices; ++v) total += (side >> v & 1) * drains[v];
      for (const auto& [from, to, capacity] : edges) {
        total += (side >> from & ~side >> to & 1) * capacity;
      }
      return total;
    };
    Effort effort({});
    const std::vector<bool> reached = network.cut({0, 1}, effort);
    int found = 0;
    for (int v = 0; v < kVertices; ++v) found |= reached[v] ? 1 << v : 0;
    ASSERT_EQ(found & 3, 3);
    for (int side = 3; side < 1 << kVertices; side += 4) ASSERT_LE(cost(found), cost(side)) << seed;
  }
}

}  // namespace
}  // namespace lowtide::budget::test
