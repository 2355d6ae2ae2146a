#pragma once

#include <cstdint>

#include "recompute/budget/timeline.h"

// Both functions make a timeline that fits `target` faster, but never faster than `min_ticks`.
namespace lowtide::budget {

// Removes the repeats for which there is room, the dearest per byte first.
void relax(Timeline& timeline, Bytes target, Ticks min_ticks);

// Trades repeats for cheaper ones, until no trade helps or about `max_steps` are spent.
void polish(Timeline& timeline, Bytes target, Ticks min_ticks, std::int64_t max_steps);

}  // namespace lowtide::budget
