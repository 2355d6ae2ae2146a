#include "recompute/budget/frontier.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "tests/cpp/budget/naive.h"

namespace lowtide::budget::test {
namespace {

// Goes through `count` budgets from the smallest up.
void expect_sound_and_monotone(const Problem& problem, int count) {
  Frontier frontier(problem);
  const Solution* previous = &frontier.smallest();
  const Bytes low = previous->peak;
  ASSERT_EQ(frontier.fit(low - 1), nullptr);
  ASSERT_LE(previous->seconds, kMaxSlowdown * frontier.fastest().seconds * (1 + 1e-9));
  for (int i = 0; i <= count; ++i) {
    const Bytes budget = low + (frontier.fastest().peak - low) * i / count;
    const Solution* solution = frontier.fit(budget);
    ASSERT_NE(solution, nullptr);
    ASSERT_TRUE(is_valid(problem, solution->sequence));
    ASSERT_TRUE(meets_demands(problem, solution->sequence));
    ASSERT_EQ(solution->peak, naive_peak(problem, solution->sequence));
    ASSERT_LE(solution->peak, budget);
    ASSERT_GE(solution->peak, previous->peak);
    ASSERT_LE(solution->seconds, previous->seconds);
    previous = solution;
  }
}

// Backward reads each link of a chain, from the last to the first. Everything takes one byte.
Problem chain(int length) {
  Problem problem{.turn = length};
  problem.buffers.assign(2 * std::size_t(length), {.bytes = 1});
  for (int i = 0; i < length; ++i) {
    problem.tasks.push_back({.writes = {i}, .seconds = 1, .repeatable = true});
    if (i > 0) problem.tasks.back().reads = {i - 1};
  }
  problem.tasks.emplace_back();
  for (int i = 0; i < length; ++i) {
    problem.tasks.push_back({.reads = {length - 1 - i}, .writes = {length + i}, .seconds = 2});
    if (i > 0) problem.tasks.back().reads.push_back(length + i - 1);
  }
  problem.tasks.emplace_back();
  return problem;
}

TEST(Frontier, MatchesExhaustiveSearchUpToTwelveTasks) {
  for (int seed = 0; seed < 45; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_problem(4 + seed % 9, seed, false);
    Frontier frontier(problem);
    const Solution& smallest = frontier.smallest();
    // Time only changes at the peak of a solution, so this covers every budget.
    for (Bytes budget = frontier.fastest().peak; budget >= smallest.peak;) {
      const Solution& solution = *frontier.fit(budget);
      ASSERT_TRUE(is_valid(problem, solution.sequence));
      ASSERT_LE(naive_peak(problem, solution.sequence), budget);
      ASSERT_EQ(solution.seconds, exhaustive_seconds(problem, budget));
      budget = solution.peak - 1;
    }
    // What is smaller still is so much slower that it is not offered.
    if (const std::optional<double> seconds =
            exhaustive_seconds(problem, smallest.peak * 95 / 100)) {
      EXPECT_GT(*seconds, 1.5 * smallest.seconds);
    }
  }
}

TEST(Frontier, GivesSoundAndMonotoneSolutions) {
  for (int seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    ASSERT_NO_FATAL_FAILURE(
        expect_sound_and_monotone(random_problem(6 + seed / 2, seed, true), 24));
  }
}

TEST(Frontier, DoesNotDependOnEarlierCallsOrInterruptions) {
  const Problem problem = random_problem(300, 7, true);
  Frontier swept(problem);
  const Bytes low = swept.smallest().peak;
  const Bytes range = swept.fastest().peak - low;
  for (int i = 0; i < 4; ++i) {
    const Bytes budget = low + range * i / 4;
    int polls = 0;
    Frontier fresh(problem, {}, [&] {
      if (++polls == 2) throw std::runtime_error("interrupted");
    });
    EXPECT_THROW(fresh.fit(budget), std::runtime_error);
    EXPECT_EQ(fresh.fit(budget)->sequence, swept.fit(budget)->sequence);
  }
}

TEST(Frontier, KeepsTheBudgetWhereTheModelIsTooHopeful) {
  const Problem problem = random_problem(60, 3, false);
  const auto measure = [&](const Sequence& sequence) {
    return Frontier::Measured{naive_peak(problem, sequence) + std::ssize(sequence) -
                              std::ssize(problem.tasks)};
  };
  Frontier frontier(problem, measure);
  ASSERT_LT(frontier.smallest().peak, frontier.fastest().peak * 3 / 4);
  for (Bytes budget = frontier.smallest().peak; budget < frontier.fastest().peak; budget += 7) {
    EXPECT_LE(measure(frontier.fit(budget)->sequence).peak, budget);
  }
}

TEST(Frontier, NestsCheckpoints) {
  const Problem problem = chain(100);
  Frontier frontier(problem);
  // Fitting 100 links and a gradient in 51 bytes takes 50 repeats.
  EXPECT_EQ(frontier.fit(51)->seconds, 300 + 50);
  // With each link run at most twice, 100 of them take more than 14 bytes.
  const Solution* tight = frontier.fit(10);
  ASSERT_NE(tight, nullptr);
  EXPECT_LE(tight->seconds, 2 * 300);
}

TEST(Frontier, PlansWhenNothingTakesTime) {
  Problem problem = chain(40);
  for (Task& task : problem.tasks) task.seconds = 0;
  expect_sound_and_monotone(problem, 8);
  EXPECT_LT(Frontier(problem).smallest().peak, 12);
}

}  // namespace
}  // namespace lowtide::budget::test
