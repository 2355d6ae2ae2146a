#pragma once

#include <span>
#include <utility>
#include <vector>

#include "core/fusion/cuda_source.h"
#include "orttraining/kernels/cuda_function.h"

namespace lowtide::fusion {

// A loop program, at one set of sizes, with its kernels loaded on one GPU.
class CudaProgram {
 public:
  CudaProgram(CudaPlan plan, std::vector<cuda::Function> functions)
      : plan_(std::move(plan)), functions_(std::move(functions)) {}

  // The elements of the one more buffer that it needs.
  [[nodiscard]] std::int64_t partial_sums() const { return plan_.partial_sums; }
  // Launches on the device's current stream.
  void run(std::span<void* const> buffers) const;

 private:
  CudaPlan plan_;
  std::vector<cuda::Function> functions_;  // By launch.
};

}  // namespace lowtide::fusion
