#pragma once

#include <cstddef>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide {

// One absence of a storage from the device, between two runs that use it. Each position means
// "before that run". The storage is an activation, or a weight whose home is the host. The link has
// a queue for each direction.
//
// Only an activation's first absence copies it to the host. With a `fetch` at the end of the
// schedule, it is the weight's gradient that leaves, right after the run that hands it over.
struct Transfer {
  ValueId storage = kNone;
  std::size_t store = 0;    // The copy to the host starts.
  std::size_t release = 0;  // Kernels wait for that copy, and the device memory is freed.
  std::size_t fetch = 0;    // It is allocated, and the copy back starts. The next read waits.
  bool operator==(const Transfer&) const = default;
};

inline constexpr std::size_t kMaxTransfers = std::size_t{1} << 18;

// The order in which nodes run. View nodes are left out: lowering makes each view where it is read.
// A node that appears again is recomputed, and a read sees the latest run of its producer. A
// storage lives from the run that makes it to the last read of that run's result, so dropping an
// activation needs no entry of its own.
struct Schedule {
  std::vector<NodeId> runs;
  std::size_t backward_begin = 0;  // runs[0, backward_begin) happen in the forward call.
  std::vector<Transfer> transfers;

  [[nodiscard]] bool sends_gradient(const Transfer& transfer) const {
    return transfer.fetch == runs.size();
  }
  bool operator==(const Schedule&) const = default;
};

// The same for a model whose weights are all on the device.
Schedule without_streaming(const Graph& graph, Schedule schedule);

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
// each transfer keeps its storage away only while no run uses it.
void verify(const Graph& graph, const Schedule& schedule);

}  // namespace lowtide
