#pragma once

#include <functional>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide::fusion {

// Nodes of a graph that are to run as one kernel.
struct Partition {
  std::vector<NodeId> nodes;      // In order, with the views between them.
  std::vector<ValueId> operands;  // Made outside. They may be views.
  std::vector<ValueId> results;   // Storages, the largest first.
};

// `members` are in order and include no view. `escapes` says whether a storage that one of them
// makes is needed outside.
Partition make_partition(const Graph& graph, const std::vector<NodeId>& members,
                         const Bindings& sizes, const std::function<bool(ValueId)>& escapes);

// All of a node's body.
Partition whole_body(const Graph& body);

// Sizes at which no two symbols are equal by chance, and that divide wherever the captured ones do.
// Nodes that fuse at these sizes fuse at any.
Bindings generic_sizes(const Graph& graph);

// By node: gradients of one class are all present or all absent in any backward pass. A node that
// reads none has kNoGradient, and one that reads two classes has kMixed.
std::vector<int> gradient_classes(const Graph& graph);
inline constexpr int kNoGradient = 0;
inline constexpr int kMixed = -1;

}  // namespace lowtide::fusion
