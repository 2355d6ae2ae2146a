#pragma once

#include <c10/core/Device.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/fusion/cuda_source.h"
#include "core/io/disk_cache.h"

namespace lowtide::cuda {

// A kernel of Lowtide's own, compiled and loaded for one GPU. It is named kCudaKernelName, and its
// one parameter is an array of words. Equal sources share their code.
class Function {
 public:
  using Extent = std::array<unsigned, 2>;

  // The device must be the current one. `cache` may be null. Throws Error if NVRTC or the driver
  // is missing or fails.
  Function(const std::string& source, c10::Device device, const DiskCache* cache);

  // On the device's current stream.
  void launch(Extent grid, Extent block, std::span<const std::int64_t> words,
              unsigned shared_bytes = 0) const;

 private:
  c10::Device device_;
  void* context_;
  void* function_;
};

// Compiles on several threads, so that a Function of any of these sources finds its code. One that
// does not compile is left out. Otherwise it is as for a Function.
void load_all(const std::vector<std::string>& sources, c10::Device device, const DiskCache* cache);

fusion::CudaLimits limits(c10::Device device);

}  // namespace lowtide::cuda
