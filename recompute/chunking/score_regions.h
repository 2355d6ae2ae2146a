#pragma once

#include <cstdint>
#include <vector>

#include "core/ir/dataflow.h"
#include "recompute/chunking/regions.h"

namespace lowtide {

// With fewer keys for each unit of a head's width, the scores are little larger than their
// operands.
inline constexpr std::int64_t kKeysPerWidth = 4;

// Each attention that makes a tensor with an element for every query and key. Its `nodes` are only
// the first, from which the rest follow.
std::vector<WideRegion> find_score_regions(const Graph& graph, const Dataflow& flow);

}  // namespace lowtide
