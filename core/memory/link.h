#pragma once

#include "core/ir/expr.h"

namespace lowtide {

// Each offloaded storage starts at a multiple of this in host memory.
inline constexpr Bytes kHostAlignment = 256;

// The way between the planned device and pinned host memory.
struct Link {
  // What sixteen lanes of PCIe 4 move. It stands in where the link has not been measured.
  static constexpr double kUsualRate = 24e9;

  Bytes capacity = 0;  // Of host memory for activations. Zero if there is no offload.
  double store_rate = kUsualRate, fetch_rate = kUsualRate;  // To the host and back, bytes a second.
  Bytes least_bytes = 0;  // A smaller activation is not worth its copies.
};

}  // namespace lowtide
