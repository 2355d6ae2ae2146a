#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "recompute/segments/step_trace.h"
#include "recompute/step/goal.h"

namespace lowtide {

struct SegmentChoices {
  std::vector<std::size_t> options;  // By segment, as is the next.
  std::vector<bool> checkpoints;     // See SegmentChoice.
  Bytes peak = 0;
  double seconds = 0;
  bool is_preferred = false;  // It is what runs where memory is no concern.

  [[nodiscard]] std::vector<SegmentChoice> of(std::span<const SegmentRecord> segments) const;
};

// An option for each segment and the groups to checkpoint: the preferred ones if they meet the
// goal, else the fastest combination that does, else the smallest. Earlier segments hold `held`,
// and the peak is at least `floor`.
//
// The segments interact only through the sum of the earlier stashes, so this is a dynamic program
// over that sum. It is exact for as long as few sums are worth keeping.
SegmentChoices choose_options(std::span<const SegmentRecord> segments, Goal goal, Bytes held = 0,
                              Bytes floor = 0);

// As StepPlanner::curve().
std::vector<SegmentChoices> segment_curve(const StepTrace& trace, int points);

}  // namespace lowtide
