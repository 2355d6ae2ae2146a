#pragma once

#include <vector>

#include "core/ir/dataflow.h"
#include "core/ir/graph.h"
#include "core/schedule/schedule.h"
#include "recompute/select/operations.h"

namespace lowtide {

// What every step of planning needs to know about a graph, which must outlive it.
// As in Dataflow, each ValueId is a storage.
struct Activations {
  explicit Activations(const Graph& graph);

  [[nodiscard]] NodeId producer(ValueId storage) const { return graph.values[storage].producer; }
  // A forward node makes it, and may make it again.
  [[nodiscard]] bool recomputable(ValueId storage) const {
    return !graph.is_input(storage) && flow.repeatable[producer(storage)];
  }
  [[nodiscard]] const Operation& operation(NodeId node) const {
    return operations[operation_of[node]];
  }

  const Graph& graph;
  Dataflow flow;
  Schedule captured;
  // By value: an input or a forward result that eager's backward reads.
  std::vector<bool> stashed;
  // By value: its size on the planned device, at the sizes of capture. Zero on any other device.
  std::vector<Bytes> captured_bytes;
  std::vector<Operation> operations;
  std::vector<int> operation_of;  // By node; kNone for views and backward nodes.
};

// By value: `schedule` holds it from the forward call for a run in backward.
std::vector<bool> held_storages(const Activations& activations, const Schedule& schedule);

}  // namespace lowtide
