#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "tests/simgpu/emulator/thread_state.h"

// Runs the CUDA source that Lowtide generates on the host. It is not thread-safe.
namespace simgpu {

// A kernel's one parameter is an array of 64-bit words.
using HostKernel = void (*)(const std::int64_t* words);

// One kernel for each source, from one run of the host's compiler. The library is kept in `cache`.
// Throws std::runtime_error if a source does not compile.
std::vector<HostKernel> compile_for_host(std::span<const std::string> sources,
                                         const std::filesystem::path& cache);

// Runs the blocks one after another, and a block's threads in turn from barrier to barrier. Their
// order is reversed at each barrier, so that a missing one changes the result. A misaligned access
// traps. Throws std::runtime_error if an assertion fails, only some threads reach a barrier,
// or a block stores past its `shared_bytes`, which begin as NaN.
void emulate(HostKernel kernel, const std::int64_t* words, Extent grid, Extent block,
             unsigned shared_bytes = kMaxSharedBytes);

}  // namespace simgpu
