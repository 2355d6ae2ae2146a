#pragma once

#include <string>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"
#include "recompute/chunking/regions.h"

namespace lowtide {

// Ways to chunk the graph at these sizes, each with smaller chunks or more regions than the one
// before: first the heads, then attention too, and then the MLPs. At long context, one more has the
// stretches in place of the MLPs that they hold, and the fused kernels. It is empty if no region is
// worth chunking. Chunks come in few sizes, so that near sizes get the same records.
std::vector<std::vector<Record>> chunkings(const Graph& graph,
                                           const std::vector<WideRegion>& regions,
                                           const Bindings& sizes);

// The size of the region's largest tensor.
Bytes widest(const Graph& graph, const WideRegion& region, const Bindings& sizes);

// A line for each of the largest regions that cannot be chunked, among those that have a tensor of
// `least` bytes.
std::vector<std::string> unchunked_regions(const Graph& graph,
                                           const std::vector<WideRegion>& regions,
                                           const Bindings& sizes, Bytes least);

}  // namespace lowtide
