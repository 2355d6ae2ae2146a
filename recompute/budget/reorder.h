#pragma once

#include "recompute/budget/timeline.h"

namespace lowtide::budget {

// Two first runs change places only if their tasks are at most this far apart in the given order.
// So each weight's gradient is ready about as early as in eager, and its all-reduce can overlap.
inline constexpr int kReorderReach = 32;

// Moves nearby runs to the other side of the highest run, if that lowers the level around it.
// Costs no time. Returns whether it changed anything.
bool reorder_at_peak(Timeline& timeline);

}  // namespace lowtide::budget
