#pragma once

#include <vector>

#include "recompute/chunking/regions.h"

namespace lowtide {

// The backward of each fused attention kernel that can run a group of heads at a time, unless one
// of `others` runs it a block of queries at a time. Forward needs no workspace to speak of.
std::vector<WideRegion> find_kernel_regions(const Graph& graph,
                                            const std::vector<WideRegion>& others);

}  // namespace lowtide
