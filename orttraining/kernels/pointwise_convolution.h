#pragma once

#include <memory>

#include "core/ir/graph.h"
#include "orttraining/executor/kernel.h"

namespace lowtide {

// A 1 x 1 convolution of channels-last pictures is a product of matrices as they lie, where oneDNN
// reorders its weights in every call. Null unless the node is a convolution or its backward, and
// has_own_products() for it.
std::unique_ptr<const Kernel> make_pointwise_convolution(const Graph& graph, const Node& node);

}  // namespace lowtide
