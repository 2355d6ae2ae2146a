#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Its record names fused attention kernels, forward or backward.
inline constexpr std::string_view kCausalFlagAction = "causal_flag";

// The mask of a fused attention kernel, forward or backward, that has one, has no dropout, and has
// as many queries as keys. Otherwise kNone.
ValueId replaceable_mask(const Graph& graph, NodeId node);

// Takes the mask from each kernel, and sets its `is_causal`.
void causal_flag(Graph& graph, std::span<const Record> records,
                 std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
