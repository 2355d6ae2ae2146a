#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Each record names a chunked node. Its parameter "nodes" names those of one partition of that
// node's body, with spaces between them.
inline constexpr std::string_view kFuseInChunks = "fuse_in_chunks";

void fuse_in_chunks(Graph& graph, std::span<const Record> records,
                    std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
