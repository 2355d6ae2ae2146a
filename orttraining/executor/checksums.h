#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace lowtide {

// Notices the changes to tensors that count no version: a fused optimizer's step, or a write
// through `.data` or NumPy. Taking them does not wait for the device.
class Checksums {
 public:
  // The message for a change to the tensor at this position. Empty if that change does no harm.
  using Complaint = std::function<std::string(std::size_t)>;

  Checksums(std::vector<at::Tensor> tensors, Complaint complaint);

  // Throws Error if a tensor has changed. Waits for the device.
  void verify() const;
  // Call it inside backward. It compares now, but for a GPU's tensors it throws only when that
  // backward ends, so that any number of calls share one wait.
  void verify_without_waiting() const;

  // From now on the tensor at `position` is looked for in `copy`, which has its layout.
  void replace(std::size_t position, at::Tensor copy) { tensors_[position] = std::move(copy); }

 private:
  struct OnDevice {
    c10::Device device;
    std::vector<std::size_t> positions;
    at::Tensor values;  // One for each position.
  };
  struct Comparison;

  [[nodiscard]] at::Tensor take(const OnDevice& group) const;
  [[nodiscard]] Comparison compare(const OnDevice& group) const;

  std::vector<at::Tensor> tensors_;
  Complaint complaint_;
  std::vector<OnDevice> groups_;
};

}  // namespace lowtide
