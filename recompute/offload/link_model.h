#pragma once

#include <cstddef>
#include <span>

#include "core/memory/link.h"

namespace lowtide {

// Copies are timed for this share of the link's rate, since ops run faster in a row than alone.
inline constexpr double kLinkHeadroom = 0.75;

// One copy over the link. Its positions are among the times at which kernels would start.
struct LinkTask {
  bool is_fetch = false;
  Bytes bytes = 0;
  std::size_t start = 0;    // It is queued once the kernels before this one have ended.
  std::size_t awaited = 0;  // This kernel waits for it.
};

// What the copies add to a step: the waits of kernels, and their slowing beside a copy. Each
// direction has a queue, in which copies that start together go in the order of their waits.
double link_seconds(const Link& link, std::span<const double> times,
                    std::span<const LinkTask> tasks);

}  // namespace lowtide
