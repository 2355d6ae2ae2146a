#pragma once

#include <string>

// NVRTC and the CUDA driver, loaded when first used, so that building needs no CUDA toolkit.
// Everything here throws Error with the library's own message.
namespace lowtide::cuda {

// Such as "13.0".
std::string compiler_version();

// Machine code for a compute capability such as 90. It needs no GPU.
std::string compile(const std::string& source, int capability);

}  // namespace lowtide::cuda
