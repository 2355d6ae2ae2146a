#pragma once

#include <cstddef>
#include <vector>

#include "core/graph.h"

namespace lowtide {

// The order in which nodes run. View nodes are left out: lowering makes each view where it is read.
// A node that appears again is recomputed, and a read sees the latest run of its producer. A
// storage lives from the run that makes it to the last read of that run's result, so dropping an
// activation needs no entry of its own.
struct Schedule {
  std::vector<NodeId> runs;
  std::size_t backward_begin = 0;  // runs[0, backward_begin) happen in the forward call.
  bool operator==(const Schedule&) const = default;
};

// Eager's order, with nothing recomputed.
Schedule captured_schedule(const Graph& graph);

// True for nodes whose first run is observable: random draws, effects, collectives, checks of a
// branch, and the exchanges with autograd.
bool keeps_its_order(const Node& node);

// Throws GraphError unless: every node runs, first in its own phase and after what it reads; only
// repeatable nodes run again; and the nodes that keep their order first run in the captured one.
void verify(const Graph& graph, const Schedule& schedule);

}  // namespace lowtide
