#pragma once

#include <c10/core/Device.h>

#include <span>
#include <vector>

#include "core/fusion/cuda_source.h"
#include "core/io/disk_cache.h"
#include "orttraining/kernels/cuda_function.h"

namespace lowtide::fusion {

// A loop program, compiled and loaded for one GPU.
class CudaProgram {
 public:
  // The device must be the current one. `cache` may be null. Throws Error if NVRTC or the driver
  // is missing or fails.
  CudaProgram(const LoopProgram& program, const std::vector<bool>& misaligned, c10::Device device,
              const DiskCache* cache);

  // The elements of the one more buffer that it needs.
  [[nodiscard]] std::int64_t partial_sums() const { return plan_.partial_sums; }
  // Launches on the device's current stream.
  void run(std::span<void* const> buffers) const;

 private:
  CudaPlan plan_;
  std::vector<cuda::Function> functions_;  // By launch.
};

}  // namespace lowtide::fusion
