#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <cstdint>

#include "core/error.h"

namespace lowtide {

// at::parallel_for is inline, and runs on one thread unless the caller is built with PyTorch's own
// OpenMP. This goes through the copy inside LibTorch.
template <typename Work>
void in_parallel(std::int64_t parts, Work work) {
  const auto run = [](std::int64_t first, std::int64_t end, void* context) {
    (*static_cast<Work*>(context))(first, end);
  };
  if (torch_parallel_for(0, parts, 1, run, &work) != 0) throw Error("a CPU kernel failed to run");
}

}  // namespace lowtide
