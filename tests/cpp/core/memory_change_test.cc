#include "orttraining/profiler/memory_change.h"

#include <gtest/gtest.h>

namespace lowtide {
namespace {

constexpr AllocatorCounters kBefore = {.current = 100, .peak = 500, .ever_allocated = 900};

TEST(ChangeBetween, NothingHappened) {
  EXPECT_EQ(change_between(kBefore, kBefore), MemoryChange{});
}

TEST(ChangeBetween, SeesAWorkspaceBelowTheOldPeak) {
  // An output of 10 and a workspace of 30, which is freed.
  EXPECT_EQ(change_between(kBefore, {.current = 110, .peak = 500, .ever_allocated = 940}),
            (MemoryChange{.rise = 40, .net = 10}));
}

TEST(ChangeBetween, ANewPeakIsExact) {
  // A workspace of 450, twice.
  EXPECT_EQ(change_between(kBefore, {.current = 100, .peak = 550, .ever_allocated = 1800}),
            (MemoryChange{.rise = 450, .net = 0}));
}

TEST(ChangeBetween, FreesRaiseNothing) {
  EXPECT_EQ(change_between(kBefore, {.current = 60, .peak = 500, .ever_allocated = 900}),
            (MemoryChange{.rise = 0, .net = -40}));
}

TEST(ChangeBetween, SurvivesAResetOfTheCounters) {
  EXPECT_EQ(change_between(kBefore, {.current = 120, .peak = 120, .ever_allocated = 0}),
            (MemoryChange{.rise = 20, .net = 20}));
}

}  // namespace
}  // namespace lowtide
