#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Each record names the nodes of one partition. Forward nodes in a backward partition run again
// inside it, and also stay where they are. What a forward partition must store depends on that, so
// the backward ones come first, under an action of their own.
inline constexpr std::string_view kFuseBackward = "fuse_backward";
inline constexpr std::string_view kFuseForward = "fuse_forward";

// Replaces the nodes of each record by one `lowtide.fused` node.
void apply_fusion(Graph& graph, std::span<const Record> records,
                  std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
