#pragma once

#include <memory>

#include "core/io/disk_cache.h"
#include "core/ir/graph.h"
#include "orttraining/executor/kernel.h"

namespace lowtide {

// Runs a `lowtide.fused` node as a loop program, which is made for the sizes and strides of each
// call and remembered. Where that fails, it runs the body in LibTorch and says so. `cache` keeps
// CUDA code between processes, and may be null.
std::unique_ptr<Kernel> make_fused_kernel(const Node& node, std::shared_ptr<const DiskCache> cache);

}  // namespace lowtide
