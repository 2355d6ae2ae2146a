#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "tests/simgpu/device/device.h"
#include "tests/simgpu/emulator/thread_state.h"

namespace simgpu {

// A function that was loaded through the driver's API.
class Kernel {
 public:
  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  // The caller holds lock_device().
  virtual cudaError_t launch(Extent grid, Extent block, void** parameters, cudaStream_t stream) = 0;
};

// The bytes of a module. A cubin knows its size, and the stand-in for NVRTC gives back source text.
std::string_view module_image(const void* data);

// Lowtide's generated source runs in the emulator. Any other kernel, such as Triton's, has no
// values.
std::unique_ptr<Kernel> load_kernel(const std::string& image, const std::string& name);

}  // namespace simgpu
