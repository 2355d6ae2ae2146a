#include "orttraining/offload/weight_checksums.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <utility>

#include "orttraining/executor/kernel_scope.h"
#include "orttraining/kernels/hash_kernel.h"

namespace lowtide {

WeightChecksums::WeightChecksums(const Program& program, c10::Device device)
    : device_(device), is_due_(std::ranges::count(program.slots, kNone, &Slot::step)) {
  for (const Exposed& exposed : program.exposed) {
    if (std::cmp_less(exposed.slot, is_due_.size()))
      is_due_[exposed.slot] = exposed.feeds_recomputation;
  }
}

void WeightChecksums::add(SlotId weight, const at::Tensor& copy) {
  if (!is_due_[weight]) return;
  is_due_[weight] = false;
  added_.push_back(weight);
  const KernelScope scope;
  if (!sums_.defined())
    sums_ = at::zeros({std::ssize(is_due_)}, at::dtype(at::kLong).device(device_));
  sums_.narrow(0, weight, 1).add_(hash_contents({&copy, 1}, device_).to(device_), sign_);
}

WeightChecksums WeightChecksums::for_backward() const {
  const KernelScope scope;
  WeightChecksums fork = *this;
  fork.is_due_.assign(is_due_.size(), false);
  for (const SlotId weight : std::exchange(fork.added_, {})) fork.is_due_[weight] = true;
  if (sums_.defined()) fork.sums_ = sums_.clone();
  fork.sign_ = -1;
  return fork;
}

SlotId WeightChecksums::changed() const {
  if (added_.empty()) return kNone;
  const KernelScope scope;
  const at::Tensor sums = sums_.cpu();
  const auto found = std::ranges::find_if(
      added_, [&](SlotId weight) { return sums.const_data_ptr<std::int64_t>()[weight] != 0; });
  return found == added_.end() ? kNone : *found;
}

}  // namespace lowtide
