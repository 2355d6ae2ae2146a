#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace lowtide {

// A few elements of each of some tensors. It notices the changes that count no version, such as a
// fused optimizer's step or an update through `.data`, as long as they touch most elements.
class ContentSample {
 public:
  explicit ContentSample(std::vector<at::Tensor> tensors);

  // Waits for the device.
  [[nodiscard]] bool differs() const;

 private:
  [[nodiscard]] std::vector<at::Tensor> take() const;

  std::vector<at::Tensor> tensors_;
  std::vector<at::Tensor> samples_;  // Bytes, one tensor per device.
};

}  // namespace lowtide
