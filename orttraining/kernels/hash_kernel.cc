#include "orttraining/kernels/hash_kernel.h"

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "core/error.h"
#include "orttraining/kernels/cuda_function.h"

namespace lowtide {
namespace {

using Word = std::uint64_t;
constexpr std::int64_t kWordBytes = sizeof(Word);

// The hash is the sum of these over all words. For each position it is a bijection, and it is far
// from linear, so that swapping words or flipping signs changes the sum too.
Word mixed(Word word, Word position) {
  word += position * 0x9e3779b97f4a7c15;
  word = (word ^ (word >> 32U)) * 0xd6e8feb86659fd93;
  return word ^ (word >> 29U);
}

// A launch takes its words in all, 1, and where the sums go; then each tensor's address and bytes.
constexpr std::size_t kFirstTensor = 3, kTensorsPerLaunch = 126;
constexpr unsigned kThreads = 256;
constexpr std::int64_t kBlockWords = 8192, kMaxBlocks = 1024;
constexpr const char* kSource = R"(// A hash of contents.
struct Words { long long at[255]; };
typedef unsigned long long Word;
extern "C" __global__ void __launch_bounds__(256) lowtide_fused(const __grid_constant__ Words w) {
  const char* const data = (const char*)w.at[3 + 2 * blockIdx.y];
  const long long bytes = w.at[4 + 2 * blockIdx.y], words = (bytes + 7) / 8;
  if (blockIdx.x * 256LL >= words) return;
  const long long aligned = (long long)data % 8 == 0 ? bytes / 8 : 0;
  Word sum = 0;
#pragma unroll 4
  for (long long i = blockIdx.x * 256LL + threadIdx.x; i < words; i += gridDim.x * 256LL) {
    Word word = 0;
    if (i < aligned) {
      word = ((const Word*)data)[i];
    } else {
      for (int b = 0; b < 8 && 8 * i + b < bytes; ++b) word |= (Word)(data[8 * i + b] & 255) << 8 * b;
    }
    word += (Word)i * 0x9e3779b97f4a7c15ULL;
    word = (word ^ (word >> 32)) * 0xd6e8feb86659fd93ULL;
    sum += word ^ (word >> 29);
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(0xffffffff, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd((Word*)w.at[2] + blockIdx.y, sum);
}
)";

// The elements, each once, with no gaps between them.
at::Tensor packed(at::Tensor tensor) {
  // One whose storage has been freed, as FSDP does, counts as empty.
  if (tensor.storage().nbytes() == 0) return tensor.new_empty({0});
  if (tensor.is_non_overlapping_and_dense()) return tensor;
  for (std::int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) tensor = tensor.narrow(d, 0, 1);
  }
  return tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
}

Word hash_on_host(const at::Tensor& dense) {
  const auto* data = static_cast<const char*>(dense.const_data_ptr());
  const auto bytes = static_cast<std::int64_t>(dense.nbytes());
  const auto word_at = [&](std::int64_t i, std::int64_t length) {
    Word word = 0;
    std::memcpy(&word, data + (i * kWordBytes), length);
    return mixed(word, i);
  };
  const auto add_up = [&](std::int64_t begin, std::int64_t end, Word sum) {
    for (std::int64_t i = begin; i < end; ++i) sum += word_at(i, kWordBytes);
    return sum;
  };
  const std::int64_t whole = bytes / kWordBytes;
  const Word rest = bytes % kWordBytes == 0 ? 0 : word_at(whole, bytes % kWordBytes);
  return rest + at::parallel_reduce(0, whole, 4 * kBlockWords, Word{0}, add_up, std::plus<>());
}

void hash_on_gpu(const cuda::Function& kernel, std::span<const at::Tensor> tensors,
                 const at::Tensor& sums) {
  for (std::size_t first = 0, next = 0; first < tensors.size(); first = next) {
    std::array<std::int64_t, kFirstTensor + (2 * kTensorsPerLaunch)> words{
        0, 1, reinterpret_cast<std::intptr_t>(sums.const_data_ptr<std::int64_t>() + first)};
    std::int64_t longest = 0;
    at::Tensor copy;  // It ends the launch, so that only one exists at a time.
    for (; next < std::min(tensors.size(), first + kTensorsPerLaunch) && !copy.defined(); ++next) {
      const at::Tensor dense = packed(tensors[next]);
      if (!dense.is_alias_of(tensors[next])) copy = dense;
      const auto bytes = static_cast<std::int64_t>(dense.nbytes());
      const std::size_t at = kFirstTensor + (2 * (next - first));
      words[at] = reinterpret_cast<std::intptr_t>(dense.const_data_ptr());
      words[at + 1] = bytes;
      words[0] += bytes / kWordBytes;
      longest = std::max(longest, bytes / kWordBytes);
    }
    const auto blocks = std::clamp<std::int64_t>(longest / kBlockWords, 1, kMaxBlocks);
    kernel.launch({static_cast<unsigned>(blocks), static_cast<unsigned>(next - first)},
                  {kThreads, 1}, words);
  }
}

std::optional<cuda::Function> gpu_kernel(c10::Device device) {
  try {
    return cuda::Function(kSource, device, nullptr);
  } catch (const Error&) {  // Without NVRTC the host does it. Fused kernels report the cause.
    return {};
  }
}

}  // namespace

at::Tensor hash_contents(std::span<const at::Tensor> tensors, c10::Device device) {
  const c10::DeviceGuard current(device);
  const auto kernel = device.is_cuda() ? gpu_kernel(device) : std::nullopt;
  const at::Tensor sums =
      at::zeros({std::ssize(tensors)}, at::dtype(at::kLong).device(kernel ? device : at::kCPU));
  if (kernel) {
    hash_on_gpu(*kernel, tensors, sums);
    return sums;
  }
  auto* sum = sums.mutable_data_ptr<std::int64_t>();
  for (const at::Tensor& tensor : tensors) {
    *sum++ = static_cast<std::int64_t>(hash_on_host(packed(tensor).cpu()));
  }
  return sums;
}

}  // namespace lowtide
