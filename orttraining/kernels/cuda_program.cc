#include "orttraining/kernels/cuda_program.h"

namespace lowtide::fusion {

void CudaProgram::run(std::span<void* const> buffers) const {
  std::vector<std::int64_t> words;
  for (std::size_t i = 0; i < functions_.size(); ++i) {
    const CudaLaunch& launch = plan_.launches[i];
    words.clear();
    for (const auto& [buffer, value] : launch.words) {
      words.push_back(value + (buffer < 0 ? 0 : reinterpret_cast<std::intptr_t>(buffers[buffer])));
    }
    const cuda::Function::Extent grid{static_cast<unsigned>(launch.grid[0]),
                                      static_cast<unsigned>(launch.grid[1])};
    functions_[i].launch(grid, launch.block, words, static_cast<unsigned>(launch.shared_bytes));
  }
}

}  // namespace lowtide::fusion
