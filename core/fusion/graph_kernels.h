#pragma once

#include <functional>

#include "core/fusion/lowering.h"

namespace lowtide::fusion {

// Visits each fused node that runs on a GPU, those in chunks too. `sizes` must bind every symbol of
// the graph. The operands are taken to be aligned and to have the graph's strides, and a chunk to
// be a full one.
void for_each_cuda_body(const Graph& graph, const Bindings& sizes,
                        const std::function<void(const Node&, const CallSizes&)>& visit);

}  // namespace lowtide::fusion
