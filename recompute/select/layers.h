#pragma once

#include <vector>

#include "recompute/select/activations.h"

namespace lowtide {

// The forward nodes [begin, end).
struct Layer {
  NodeId begin = 0;
  NodeId end = 0;
  ScopeId scope = kNone;  // kNone for a segment, which is no module call.
  bool operator==(const Layer&) const = default;
};

// The blocks that a model repeats, in forward order. No two overlap.
//
// A block is a module call that holds a heavy op and something more, and that is numbered
// ("layers.3") or has a sibling of its class. The layers are the outermost blocks, except that a
// block which is only a chain of smaller ones, like a stage of a ResNet, gives way to those.
// Where layers so found would hold less than half of the heavy ops, the forward pass is cut into
// segments instead: about the square root of its stashed tensors, at its narrowest points.
std::vector<Layer> find_layers(const Activations& activations);

}  // namespace lowtide
