#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/ir/graph.h"

namespace lowtide {

// The standard providers. That of a further GPU is "CUDAExecutionProvider:1".
inline constexpr std::string_view kCpuProvider = "CPUExecutionProvider";
inline constexpr std::string_view kCudaProvider = "CUDAExecutionProvider";
// Stands as the provider of the copies from one provider to another.
inline constexpr std::string_view kCopyProvider = "Memcpy";

// Runs nodes on one device. Two providers never share a tensor, even where they share a device.
struct Provider {
  std::string name;
  std::string device;  // PyTorch's name for it: "cuda:0".
  // What rules know it by.
  bool is_gpu = false;
  int index = 0;
  std::string vendor;  // "nvidia", "amd" or "intel".
};

// The provider fuses and compiles runs of its nodes. So does the default one, which has no name.
bool compiles(std::string_view provider);

// The first provider that ONNX Runtime's word for a device ("gpu:1", "cuda", ...) means, or kNone.
int find_provider(std::span<const Provider> providers, std::string_view designation);

}  // namespace lowtide
