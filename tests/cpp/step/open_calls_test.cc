#include "recompute/step/open_calls.h"

#include <gtest/gtest.h>

#include "recompute/step/memory_budget.h"

namespace lowtide {
namespace {

constexpr Bytes kMiB = Bytes{1} << 20;

TEST(OpenCalls, ANewCallGetsWhatTheOthersLeave) {
  OpenCalls calls;
  auto first = calls.open({.module = "backbone", .held = 30, .peak = 50});
  EXPECT_EQ(calls.share_of(Goal::fit(100), "head").allowance(), 70);
  EXPECT_TRUE(calls.share_of(Goal::smallest(), "head").is_smallest());
  first.reset();
  EXPECT_EQ(calls.share_of(Goal::fit(100), "head").allowance(), 100);
}

TEST(OpenCalls, CallsThatCameTogetherShareFromThenOn) {
  OpenCalls calls;
  const auto first = calls.open({.held = 10});
  const auto second = calls.open({.held = 10});
  EXPECT_TRUE(calls.close(second));
  EXPECT_FALSE(calls.close(first));
  EXPECT_EQ(calls.share_of(Goal::fit(100), "").allowance(), 50);
  EXPECT_EQ(calls.share_of(Goal::fit(100), "other").allowance(), 100);
}

TEST(OpenCalls, OnlyAsManyAreEvictedAsNeeded) {
  OpenCalls calls;
  const auto evict = [] { return Bytes{1}; };
  const auto first = calls.open({.held = 30, .peak = 40, .evict = evict});
  const auto second = calls.open({.held = 30, .peak = 40, .evict = evict});
  calls.make_room(Goal::fit(100), 20);
  EXPECT_EQ(calls.held(), 60);
  calls.make_room(Goal::fit(100), 40);
  EXPECT_EQ(calls.held(), 31);
}

TEST(BudgetState, UndividedWorkGetsAThirdOfIt) {
  BudgetState budget({MemoryBudget::Kind::kBytes, 300.0 * kMiB});
  EXPECT_FALSE(budget.is_pressed_by(100 * kMiB));
  EXPECT_TRUE(budget.is_pressed_by(101 * kMiB));
  EXPECT_EQ(budget.rows_at_once(kMiB, 30 * kMiB, 0), 64);
  EXPECT_TRUE(budget.prefer_smallest_parts());
  EXPECT_EQ(budget.rows_at_once(kMiB, 0, 256 * kMiB), 32);
  EXPECT_FALSE(budget.prefer_smallest_parts());
}

}  // namespace
}  // namespace lowtide
