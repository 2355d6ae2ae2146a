#pragma once

#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// What the plan has settled before fusion. Both are by node.
struct FusionLimits {
  std::vector<bool> repeated;      // The plan recomputes it.
  std::vector<bool> recomputable;  // It may be recomputed inside a backward kernel.
};

// Fuses the graph, and returns the records that do so.
std::vector<Record> fuse(Graph& graph, const FusionLimits& limits);

// For a graph that has only forward nodes and runs each of them once, such as a chunk's body.
std::vector<Record> fuse_without_checkpoints(Graph& graph);

}  // namespace lowtide
