#pragma once

#include <algorithm>

#include "core/ir/expr.h"

namespace lowtide {

// One or more allocations and frees. Both figures are relative to the level before them.
struct MemoryChange {
  Bytes rise = 0;               // The highest point. Never negative, and never below `net`.
  Bytes net = 0;                // The end.
  const void* block = nullptr;  // Its address, if this is known to be a single block.
  bool operator==(const MemoryChange&) const = default;
};

// A caching allocator's statistics. Its user may reset the last two at any time.
struct AllocatorCounters {
  Bytes current = 0;
  Bytes peak = 0;
  Bytes ever_allocated = 0;
};

// What happened between two readings. `rise` is exact if the allocations came before the frees, as
// they do in one kernel, or if they set a new peak. Otherwise it is an upper bound.
inline MemoryChange change_between(const AllocatorCounters& before,
                                   const AllocatorCounters& after) {
  const Bytes net = after.current - before.current;
  const Bytes bound =
      std::min(after.ever_allocated - before.ever_allocated, after.peak - before.current);
  return {.rise = std::max({bound, net, Bytes{0}}), .net = net};
}

}  // namespace lowtide
