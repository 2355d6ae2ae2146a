#pragma once

#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Fuses the body of each chunked node, and returns the records that do so.
std::vector<Record> fuse_chunk_bodies(Graph& graph);

}  // namespace lowtide
