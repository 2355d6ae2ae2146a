#include "core/memory/arena_plan.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/memory/segment_map.h"
#include "tests/cpp/budget/naive.h"

namespace lowtide {
namespace {

constexpr Bytes kMebibyte = Bytes{1} << 20;

// Steps with up to three results, often of one size, and sometimes a workspace.
std::vector<LargeBlock> random_blocks(budget::test::Dice& dice) {
  std::vector<LargeBlock> blocks;
  constexpr int kSteps = 40;
  for (int step = 0; step < kSteps; ++step) {
    const Bytes common = kMebibyte + 1 + dice.below(30 << 20);
    for (int results = 1 + dice.below(3); results > 0; --results) {
      const Bytes bytes = dice.below(2) == 0 ? common : (2 + dice.below(8)) * kMebibyte;
      const auto slot = static_cast<SlotId>(blocks.size());
      blocks.push_back({step, slot, step, step + dice.below(kSteps - step), bytes});
    }
    if (dice.below(2) == 0) blocks.push_back({step, kNone, step, step, common});
  }
  return blocks;
}

std::vector<Bytes> no_spare() {
  return {};
}

// Checks what Steering relies on, and gives the bytes that went outside.
Bytes check_layout(const std::vector<LargeBlock>& blocks, const std::vector<ByteRange>& holes,
                   const ArenaLayout& layout) {
  const auto is_gap = [](Bytes bytes) { return bytes == 0 || bytes > kLargestSmallBlock; };
  std::vector<std::pair<LargeBlock, ByteRange>> placed;
  Bytes outside = 0;
  for (const LargeBlock& block : blocks) {
    const ArenaSite& site = layout.steps.at(block.step);
    outside += site.is_outside ? block.bytes : 0;
    if (site.is_outside) continue;
    const auto own = std::ranges::find(site.windows, block.slot, &Window::slot);
    const ByteRange range = own->range;
    EXPECT_GE(range.size(), block.bytes);
    EXPECT_TRUE(std::ranges::any_of(holes, [&](ByteRange hole) {
      return hole.contains(range) && is_gap(range.begin - hole.begin) &&
             is_gap(hole.end - range.end);
    }));
    for (auto later = std::next(own); later != site.windows.end(); ++later) {
      EXPECT_TRUE(later->range.size() < block.bytes || later->range.size() > range.size());
    }
    for (const auto& [other, taken] : placed) {
      if (other.last < block.first) continue;
      const Bytes gap = std::max(range.begin - taken.end, taken.begin - range.end);
      EXPECT_TRUE(is_gap(gap) && (gap > 0 || other.step != block.step)) << gap;
    }
    placed.emplace_back(block, range);
  }
  return outside;
}

TEST(ArenaLayouts, WindowsAreApartAndEachIsItsBlocksBestFit) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    budget::test::Dice dice(seed);
    const std::vector<LargeBlock> blocks = random_blocks(dice);
    const Bytes obstacle = 512 * Bytes{dice.below(200'000)};
    const std::vector<ByteRange> holes{{0, obstacle},
                                       {obstacle + (3 * kMebibyte), 2000 * kMebibyte}};
    EXPECT_EQ(check_layout(blocks, holes, lay_out(blocks, holes, no_spare).value()), 0);
  }
}

TEST(ArenaLayouts, WhatDoesNotFitGoesOutsideIfThereIsRoom) {
  budget::test::Dice dice(1);
  const std::vector<LargeBlock> blocks = random_blocks(dice);
  const std::vector<ByteRange> holes{{0, 300 * kMebibyte}};
  EXPECT_FALSE(lay_out(blocks, holes, no_spare));
  const auto layout = lay_out(blocks, holes, [] { return std::vector{2000 * kMebibyte}; });
  EXPECT_GT(check_layout(blocks, holes, layout.value()), 0);
}

TEST(ArenaLayouts, AWorkspaceWindowCoversWhatBestFitWastes) {
  // 40 MiB are live at most. But the first hole is too small for the last block, which follows 10.
  const std::vector<BlockEvent> events{
      {1, 20 * kMebibyte}, {2, 10 * kMebibyte}, {1, 0}, {3, 30 * kMebibyte}, {2, 0}, {3, 0}};
  EXPECT_NEAR(workspace_window(events, {}, 40 * kMebibyte), 60 * kMebibyte, 1.1 * kMebibyte);
  // The first block takes the window of a result that comes only at the end.
  const std::vector results{30 * kMebibyte};
  EXPECT_EQ(workspace_window(events, results, 10 * kMebibyte), 10 * kMebibyte);
}

TEST(SegmentMaps, FollowTheAllocatorsSplittingAndMerging) {
  SegmentMap map;
  map.add_segment({0, 10 * kMebibyte});
  map.add_segment({10 * kMebibyte, 20 * kMebibyte});
  map.allocate(0, (4 * kMebibyte) - 100);
  map.allocate(4 * kMebibyte, 5 * kMebibyte);  // The last MiB is too small to split off.
  map.allocate(99 * kMebibyte, kMebibyte);     // Another segment's.
  EXPECT_EQ(map.holes(), (std::vector<ByteRange>{{10 * kMebibyte, 20 * kMebibyte}}));
  map.free(0);
  EXPECT_EQ(map.holes().front(), (ByteRange{0, 4 * kMebibyte}));
  map.free(4 * kMebibyte);
  EXPECT_TRUE(map.is_empty());
  EXPECT_EQ(map.holes().size(), 2);  // Segments never merge.
}

}  // namespace
}  // namespace lowtide
