#include "orttraining/kernels/cuda_program.h"

#include <string>

namespace lowtide::fusion {

CudaProgram::CudaProgram(const LoopProgram& program, const std::vector<bool>& misaligned,
                         c10::Device device, const DiskCache* cache)
    : plan_(plan_for_cuda(program, misaligned, cuda::multiprocessors(device))) {
  for (CudaLaunch& launch : plan_.launches) {
    functions_.emplace_back(launch.source, device, cache);
    std::string().swap(launch.source);
  }
}

void CudaProgram::run(std::span<void* const> buffers) const {
  std::vector<std::int64_t> words;
  for (std::size_t i = 0; i < functions_.size(); ++i) {
    const CudaLaunch& launch = plan_.launches[i];
    words.clear();
    for (const auto& [buffer, value] : launch.words) {
      words.push_back(value + (buffer < 0 ? 0 : reinterpret_cast<std::intptr_t>(buffers[buffer])));
    }
    functions_[i].launch(launch.grid, launch.block, words);
  }
}

}  // namespace lowtide::fusion
