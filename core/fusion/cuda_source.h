#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "core/fusion/loop_program.h"

namespace lowtide::fusion {

// The name of the kernel in each source. Its one parameter is an array of 64-bit words.
inline constexpr const char* kCudaKernelName = "lowtide_fused";

// What a plan needs to know of its GPU.
struct CudaLimits {
  int multiprocessors = 0;
  int shared_bytes = 48 << 10;  // The most that one block can have.
};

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
  Size shared_bytes;  // Beyond what the source declares.

  // Bytes of global memory. An access counts each element once, however often it is broadcast.
  Size moved;
  Size moved_narrowly;  // Of those, the reals that go by column in accesses under 16 bytes.
  Size needed;          // One pass over each of the program's tensors that it uses.
};

struct CudaPlan {
  std::vector<CudaLaunch> launches;
  // The elements of one more scratch buffer, after the program's, for what launches hand on.
  Size partial_sums;
};

// `misaligned` is by input: its address is not a multiple of 16.
CudaPlan plan_for_cuda(LoopProgram program, const std::vector<bool>& misaligned,
                       const CudaLimits& limits);

// What every source begins with. It uses the types T and I, and the constants V, U, TX and TY.
std::string_view cuda_prelude();

}  // namespace lowtide::fusion
