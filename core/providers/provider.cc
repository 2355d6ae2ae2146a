#include "core/providers/provider.h"

#include <algorithm>
#include <cctype>

namespace lowtide {
namespace {

bool is_designated(const Provider& provider, std::string_view designation) {
  std::string word(designation);
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  const std::size_t colon = word.find(':');
  const std::string kind = word.substr(0, colon);
  if (designation == provider.name) return true;
  if (kind == "cpu") return !provider.is_gpu;
  if (kind == "accelerator") return provider.is_gpu;
  if (kind == "cuda") return provider.is_gpu && provider.vendor == "nvidia";
  if (kind != "gpu" || !provider.is_gpu) return false;
  if (colon == std::string::npos) return true;
  const std::string suffix = word.substr(colon + 1);
  return suffix == provider.vendor || suffix == std::to_string(provider.index);
}

}  // namespace

bool compiles(std::string_view provider) {
  const std::string_view stem = provider.substr(0, provider.find(':'));
  return provider.empty() || stem == kCpuProvider || stem == kCudaProvider;
}

int find_provider(std::span<const Provider> providers, std::string_view designation) {
  const auto found = std::ranges::find_if(
      providers, [&](const Provider& provider) { return is_designated(provider, designation); });
  return found == providers.end() ? kNone : static_cast<int>(found - providers.begin());
}

}  // namespace lowtide
