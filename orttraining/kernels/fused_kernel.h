#pragma once

#include <memory>

#include "core/io/disk_cache.h"
#include "core/ir/graph.h"
#include "orttraining/executor/kernel.h"

namespace lowtide {

// Runs a `lowtide.fused` node as a loop program. Nodes with equal bodies share it, and a call with
// new sizes only binds them; see kernel_cache.h. Where that fails, it runs the body in LibTorch and
// says so. `cache` keeps CUDA code between processes, and may be null.
std::unique_ptr<Kernel> make_fused_kernel(const Node& node, std::shared_ptr<const DiskCache> cache);

}  // namespace lowtide
