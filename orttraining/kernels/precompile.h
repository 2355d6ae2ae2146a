#pragma once

#include <c10/core/Device.h>

#include "core/io/disk_cache.h"
#include "core/ir/graph.h"

namespace lowtide {

// Compiles the CUDA kernels of the graph's fused nodes side by side, where their first runs would
// do so one after another. It looks at each distinct body once in a process, and leaves any failure
// for that run to report. `cache` may be null.
void precompile_kernels(const Graph& graph, const Bindings& sizes, c10::Device device,
                        const DiskCache* cache);

}  // namespace lowtide
