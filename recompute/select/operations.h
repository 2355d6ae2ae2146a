#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/ir/dataflow.h"
#include "core/ir/graph.h"
#include "recompute/ort/op_names.h"

namespace lowtide {

// The forward nodes that ONNX Runtime would show as one op: a single kernel, the four of a CPU
// dropout, or the eight of a GELU that is written out.
struct Operation {
  std::string name;  // "BiasGelu"
  // What it is, in the terms of parts_of(): "Gelu". Empty for a copy that only changes the layout.
  std::string part;
  // Parts that an id may name as well, such as the Add of a linear layer's bias.
  std::vector<std::string_view> extras;
  OpClass kind = OpClass::kUnknown;
  std::vector<NodeId> nodes;  // Ascending.
};

// Each forward node but the views is in exactly one. They are in the order of their last nodes,
// which is a topological one.
std::vector<Operation> find_operations(const Graph& graph, const Dataflow& flow);

}  // namespace lowtide
