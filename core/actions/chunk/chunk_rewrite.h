#pragma once

#include <cstdint>

#include "core/actions/chunk/chunk_region.h"
#include "core/ir/graph_editor.h"

namespace lowtide {

// Replaces a region of `before` in `graph`, which is `before` as `editor` has changed it so far.
void rewrite_region(const Graph& before, const ChunkRegion& region, std::int64_t chunk_rows,
                    bool early, Graph& graph, GraphEditor& editor);

}  // namespace lowtide
