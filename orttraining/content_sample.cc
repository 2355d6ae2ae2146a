#include "orttraining/content_sample.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <map>
#include <utility>

#include "orttraining/kernel_scope.h"

namespace lowtide {
namespace {

constexpr std::int64_t kSampledElements = 4;

// Adjacent elements, so that one kernel can gather them all. Not the first ones, which in an
// embedding belong to the padding and never change.
at::Tensor sample_of(const at::Tensor& tensor) {
  const bool dense = tensor.is_non_overlapping_and_dense();
  const std::int64_t start = dense ? tensor.numel() / 2 : 0;
  const std::int64_t count = dense ? std::min(kSampledElements, tensor.numel() - start) : 1;
  return tensor.as_strided({count}, {1}, tensor.storage_offset() + start).view(at::kByte);
}

}  // namespace

ContentSample::ContentSample(std::vector<at::Tensor> tensors)
    : tensors_(std::move(tensors)), samples_(take()) {}

std::vector<at::Tensor> ContentSample::take() const {
  const KernelScope scope;
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, std::vector<at::Tensor>> by_device;
  for (const at::Tensor& tensor : tensors_) {
    if (tensor.numel() == 0 || tensor.storage().nbytes() == 0 || tensor.is_conj()) continue;
    by_device[{tensor.device().type(), tensor.device().index()}].push_back(sample_of(tensor));
  }
  std::vector<at::Tensor> samples;
  samples.reserve(by_device.size());
  for (const auto& [device, pieces] : by_device) samples.push_back(at::cat(pieces));
  return samples;
}

bool ContentSample::differs() const {
  return !std::ranges::equal(take(), samples_, [](const at::Tensor& a, const at::Tensor& b) {
    return a.device() == b.device() && a.equal(b);
  });
}

}  // namespace lowtide
