#pragma once

#include <optional>

#include "core/fusion/cuda_geometry.h"

namespace lowtide::fusion {

// Writes the source and the words of one launch. A thread that has stored a column's sums goes on
// to run that column of `follower`, which is a loop of one axis. That takes a resident
// geometry with one lane and one row of blocks.
CudaLaunch write_cuda_kernel(const CudaAccesses& accesses, const Loop& loop,
                             const CudaGeometry& geometry,
                             const std::optional<Loop>& follower = {});

}  // namespace lowtide::fusion
