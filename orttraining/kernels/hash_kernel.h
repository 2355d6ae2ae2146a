#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace lowtide {

// One int64 for each of the tensors, which are plain and on `device`. It covers every bit of the
// elements, in their order in memory, and a change to any one word is sure to change it.
// It does not wait for the device. Call it inside a KernelScope.
at::Tensor hash_contents(std::span<const at::Tensor> tensors, c10::Device device);

}  // namespace lowtide
