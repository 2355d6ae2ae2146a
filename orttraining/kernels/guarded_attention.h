#pragma once

#include <memory>

#include "core/ir/graph.h"
#include "orttraining/executor/kernel.h"

namespace lowtide {

// For a node that has a `formula`: PyTorch's fused kernel, whose results the formula replaces where
// the two could differ by more than rounding. Finding that out waits for the device.
// Throws GraphError if the node is not attention.
std::unique_ptr<const Kernel> make_guarded_attention(const Node& node);

}  // namespace lowtide
