#pragma once

#include <cstdint>

#include "recompute/budget/timeline.h"

// Both functions make a timeline that fits `target` faster, but never faster than `min_ticks`.
// Each looks at every repeat once, and beyond that takes about `max_steps`.
namespace lowtide::budget {

// Removes the repeats for which there is room, the dearest per byte first.
void relax(Timeline& timeline, Bytes target, Ticks min_ticks, std::int64_t max_steps);

// Trades repeats for cheaper ones, until no trade helps.
void polish(Timeline& timeline, Bytes target, Ticks min_ticks, std::int64_t max_steps);

}  // namespace lowtide::budget
