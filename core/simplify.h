#pragma once

#include "core/graph.h"

namespace lowtide {

// Removes the nodes that no output, gradient, effect or size depends on. Random nodes stay: they
// advance the generator. Runs before scheduling, since it renumbers nodes and values.
void remove_dead_nodes(Graph& graph);

}  // namespace lowtide
