#pragma once

#include "core/ir/expr.h"

namespace lowtide {

// Each offloaded storage starts at a multiple of this in host memory.
inline constexpr Bytes kHostAlignment = 256;

// The way between the planned device and pinned host memory.
struct Link {
  Bytes capacity = 0;                     // Of host memory. Zero if there is no offload.
  double store_rate = 0, fetch_rate = 0;  // To the host and back, in bytes per second.
  Bytes least_bytes = 0;                  // A smaller storage is not worth its copies.
};

}  // namespace lowtide
