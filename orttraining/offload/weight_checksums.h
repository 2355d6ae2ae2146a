#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/schedule/program.h"

namespace lowtide {

// Notices a change to a streamed weight that recomputation reads. The host would take seconds to
// read all of a large model, so the device sums the copies that it gets anyway.
class WeightChecksums {
 public:
  WeightChecksums(const Program& program, c10::Device device);

  // For the first copy in each pass. Backward works on a fork of forward's checksums.
  void add(SlotId weight, const at::Tensor& copy);
  [[nodiscard]] WeightChecksums for_backward() const;
  // A weight that backward has found changed, or kNone. It waits for the device.
  [[nodiscard]] SlotId changed() const;

 private:
  c10::Device device_;
  std::vector<bool> is_due_;  // By input.
  std::vector<SlotId> added_;
  at::Tensor sums_;  // By input. Backward takes its own from forward's.
  int sign_ = 1;
};

}  // namespace lowtide
