#pragma once

#include "core/ir/graph.h"

namespace lowtide {

// Throws GraphError naming the first node or value that breaks a rule of core/ir/graph.h.
// Every pass may assume a verified graph, and must leave one.
void verify(const Graph& graph);

}  // namespace lowtide
