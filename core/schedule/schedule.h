#pragma once

#include <cstddef>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide {

// A stashed storage that waits for backward in host memory. Each position means "before that run".
// Copies go one at a time: stores that start together in the list's order, fetches in its reverse.
struct Transfer {
  ValueId storage = kNone;
  std::size_t store = 0;    // The copy to the host starts. The forward call has no more use for it.
  std::size_t release = 0;  // The forward call waits for that copy, and frees the device memory.
  std::size_t fetch = 0;    // Backward allocates, and starts the copy back. The first read waits.
  bool operator==(const Transfer&) const = default;
};

inline constexpr std::size_t kMaxTransfers = std::size_t{1} << 15;

// The order in which nodes run. View nodes are left out: lowering makes each view where it is read.
// A node that appears again is recomputed, and a read sees the latest run of its producer. A
// storage lives from the run that makes it to the last read of that run's result, so dropping an
// activation needs no entry of its own.
struct Schedule {
  std::vector<NodeId> runs;
  std::size_t backward_begin = 0;  // runs[0, backward_begin) happen in the forward call.
  std::vector<Transfer> transfers;
  bool operator==(const Schedule&) const = default;
};

// Eager's order, with nothing recomputed.
Schedule captured_schedule(const Graph& graph);

// True for nodes whose first run is observable: random draws, effects, collectives, checks of a
// branch, and the exchanges with autograd.
bool keeps_its_order(const Node& node);

// By value: a tensor's storage on the planned device, which the forward pass makes and the caller
// cannot reach.
std::vector<bool> offloadable_storages(const Graph& graph);

// Throws GraphError unless: every node runs, first in its own phase and after what it reads; only
// repeatable nodes run again; the nodes that keep their order first run in the captured one; and
// each transfer moves another stashed storage, while no run uses it.
void verify(const Graph& graph, const Schedule& schedule);

}  // namespace lowtide
