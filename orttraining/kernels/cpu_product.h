#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "core/ir/graph.h"
#include "orttraining/executor/kernel.h"

// MKL keeps to 256-bit vectors on AMD's processors. Where these have AVX-512, Lowtide multiplies
// large float32 matrices itself. That rounds differently, so exact graphs do without it.
namespace lowtide {

// For a factor of that type and device.
bool has_own_products(const Value& factor);
// Below such sizes, packing and padding cost more than the wide vectors gain.
inline bool is_large_product(std::int64_t rows, std::int64_t columns, std::int64_t terms) {
  return rows >= 32 && columns >= 48 && terms >= 16;
}

// Null unless the node is a plain product that this processor does better than PyTorch's library.
std::unique_ptr<const Kernel> make_cpu_product(const Graph& graph, const Node& node);

// These run on any device. `start` and `total` may be undefined, for zero.
at::Tensor product_from(const at::Tensor& start, const at::Tensor& left, const at::Tensor& right);
void accumulate_product(at::Tensor& total, const at::Tensor& left, const at::Tensor& right);

}  // namespace lowtide
