#pragma once

#include "core/ir/graph.h"

namespace lowtide {

// A graph from a file may only compute. Throws GraphError, naming the op, unless every node and
// every body holds only Lowtide's own ops that need no Python, and ATen ops that are known to take
// no file name.
void check_ops_are_allowed(const Graph& graph);

}  // namespace lowtide
