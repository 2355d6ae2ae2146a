#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "core/fusion/loop_program.h"

namespace lowtide::fusion {

// The name of the kernel in each source. Its one parameter is an array of 64-bit words.
inline constexpr const char* kCudaKernelName = "lowtide_fused";

struct CudaLaunch {
  struct Word {
    int buffer = -1;  // If set, the word is that buffer's address plus `value` bytes.
    Size value;
  };

  // It needs no header. Sizes, strides and constants are words, so one source serves many sizes,
  // and it holds no name or other text of the user's.
  std::string source;
  std::vector<Word> words;
  std::array<Size, 2> grid{};
  std::array<unsigned, 2> block{};
};

struct CudaPlan {
  std::vector<CudaLaunch> launches;
  // The elements of one more scratch buffer, after the program's, for partial column sums.
  Size partial_sums;
};

// `misaligned` is by input: its address is not a multiple of 16.
CudaPlan plan_for_cuda(LoopProgram program, const std::vector<bool>& misaligned,
                       int multiprocessors);

// What every source begins with. It uses the type T, and the constants V, TX and TY.
std::string_view cuda_prelude();

}  // namespace lowtide::fusion
