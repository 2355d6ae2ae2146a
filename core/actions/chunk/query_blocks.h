#pragma once

#include <cstdint>

#include "core/actions/chunk/query_region.h"
#include "core/ir/graph_editor.h"

namespace lowtide {

// Replaces the region by one `lowtide.chunked` node in each pass. That of backward computes each
// block's scores again. `before` is the graph as the region found it.
void rewrite_in_query_blocks(const Graph& before, const QueryRegion& region, std::int64_t queries,
                             Graph& graph, GraphEditor& editor);

}  // namespace lowtide
