#pragma once

#include <vector>

#include "core/fusion/cuda_source.h"

namespace lowtide::fusion {

// How the threads of a launch share out a loop.
struct CudaGeometry {
  int lanes = 1;
  // Along the columns, and along the rows.
  std::array<Size, 2> grid{};
  std::array<unsigned, 2> block{};
  // Each thread has one set of columns, so values stay in registers from sweep to sweep. Otherwise
  // a block streams over a row once for each sweep.
  bool resident = true;
  // If set, column sums go to this buffer, as [sum, block row, column], and not to their own.
  int partial_buffer = -1;
};

// Writes the source and the words of one launch.
CudaLaunch write_cuda_kernel(const LoopProgram& program, const Loop& loop,
                             const CudaGeometry& geometry, const std::vector<bool>& misaligned);

}  // namespace lowtide::fusion
