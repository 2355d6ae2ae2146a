#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "core/ir/graph.h"
#include "orttraining/executor/kernel.h"

// MKL keeps to 256-bit vectors on AMD's processors. Where these have AVX-512, Lowtide multiplies
// large float32 matrices itself. That rounds differently, so exact graphs do without it.
namespace lowtide {

// Null unless the node is a plain product that this processor does better than PyTorch's library.
std::unique_ptr<const Kernel> make_cpu_product(const Graph& graph, const Node& node);

// Adds left @ right to `total`, which may be undefined for zero. Runs on any device.
void accumulate_product(at::Tensor& total, const at::Tensor& left, const at::Tensor& right);

}  // namespace lowtide
