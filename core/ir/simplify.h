#pragma once

#include "core/ir/graph.h"

namespace lowtide {

// Removes the nodes that no output, gradient, effect or size depends on. Random nodes stay: they
// advance the generator. Runs before scheduling, since it renumbers nodes and values.
void remove_dead_nodes(Graph& graph);

// Sets Node::pointwise wherever the runtime can write a result over an operand.
void mark_pointwise(Graph& graph);

}  // namespace lowtide
