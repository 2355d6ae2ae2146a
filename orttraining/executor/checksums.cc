#include "orttraining/executor/checksums.h"

#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "orttraining/executor/kernel_scope.h"
#include "orttraining/kernels/hash_kernel.h"

namespace lowtide {

struct Checksums::Comparison {
  std::vector<std::size_t> positions;
  Complaint complaint;
  at::Tensor differs;  // One truth value for each position.

  void report() const {
    const at::Tensor on_host = differs.cpu();
    for (std::size_t i = 0; i < positions.size(); ++i) {
      if (!on_host.const_data_ptr<bool>()[i]) continue;
      if (const std::string message = complaint(positions[i]); !message.empty()) {
        throw Error(message);
      }
    }
  }
};

Checksums::Checksums(std::vector<at::Tensor> tensors, Complaint complaint)
    : tensors_(std::move(tensors)), complaint_(std::move(complaint)) {
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const auto found = std::ranges::find(groups_, tensors_[i].device(), &OnDevice::device);
    OnDevice& group =
        found != groups_.end() ? *found : groups_.emplace_back(OnDevice{tensors_[i].device()});
    group.positions.push_back(i);
  }
  for (OnDevice& group : groups_) group.values = take(group);
}

at::Tensor Checksums::take(const OnDevice& group) const {
  const KernelScope scope;
  std::vector<at::Tensor> tensors;
  tensors.reserve(group.positions.size());
  for (const std::size_t i : group.positions) {
    // Module.to() gives a weight another device under the same tensor.
    tensors.push_back(tensors_[i].to(group.device));
  }
  return hash_contents(tensors, group.device);
}

Checksums::Comparison Checksums::compare(const OnDevice& group) const {
  const KernelScope scope;
  return {group.positions, complaint_, take(group).ne(group.values)};
}

void Checksums::verify() const {
  for (const OnDevice& group : groups_) compare(group).report();
}

void Checksums::verify_without_waiting() const {
  using Pending = std::vector<Comparison>;
  static std::mutex mutex;
  static std::map<std::pair<int, c10::DeviceIndex>, std::weak_ptr<Pending>> by_backward;
  for (const OnDevice& group : groups_) {
    Comparison comparison = compare(group);
    const int task = torch::autograd::get_current_graph_task_id();
    if (comparison.differs.is_cpu() || task < 0) {
      comparison.report();
      continue;
    }
    const std::scoped_lock lock(mutex);
    std::erase_if(by_backward, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Pending>& known = by_backward[{task, group.device.index()}];
    std::shared_ptr<Pending> pending = known.lock();
    if (!pending) {
      known = pending = std::make_shared<Pending>();
      torch::autograd::Engine::get_default_engine().queue_callback([pending] {
        const KernelScope scope;
        const Pending due = std::exchange(*pending, {});  // The engine holds this for a while.
        std::vector<at::Tensor> all;
        all.reserve(due.size());
        for (const Comparison& each : due) all.push_back(each.differs);
        if (!at::cat(all).any().is_nonzero()) return;
        for (const Comparison& each : due) each.report();
      });
    }
    pending->push_back(std::move(comparison));
  }
}

}  // namespace lowtide
