#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

inline constexpr std::string_view kChunkAction = "chunk";
inline constexpr std::string_view kChunkQueriesAction = "chunk_queries";
inline constexpr std::string_view kChunkHeadsAction = "chunk_heads";

// Asks for `nodes`, a ChunkRegion, to run at most `rows` rows at a time. With `early`, its backward
// runs in the forward pass.
Record chunk_record(const Graph& graph, const std::vector<NodeId>& nodes, std::int64_t rows,
                    bool early);

// Asks for the QueryRegion that starts at `seed` to run at most `queries` queries at a time.
Record chunk_queries_record(const Graph& graph, NodeId seed, std::int64_t queries);

// Asks for the backward of a fused attention kernel to run at most `heads` of its HeadGroups at a
// time.
Record chunk_heads_record(const Graph& graph, NodeId kernel, std::int64_t heads);

// All three actions. Each replaces each region by `lowtide.chunked` nodes. If a region held a large
// output, that becomes lazy (see LazyOutputSpec), and further outputs follow the graph's own.
void chunk_regions(Graph& graph, std::span<const Record> records,
                   std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
