#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <unordered_map>
#include <vector>

#include "core/schedule/program.h"
#include "orttraining/executor/frame.h"
#include "orttraining/offload/host_block.h"
#include "orttraining/offload/weight_checksums.h"

namespace lowtide {

// Carries out a program's transfers in one pass. While a storage is away, its slot holds the
// weight itself, or for an activation a capsule with a HostTensor.
class Transfers {
 public:
  // Without a `block`, activations that have no copy on the host stay where they are.
  Transfers(std::shared_ptr<Offloader> offloader, const Executable& executable,
            const Program& program, Frame& frame, std::shared_ptr<const HostBlock> block,
            WeightChecksums checksums);
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  // The host waits until it may change the weights again.
  ~Transfers();

  // Call both for each step in order, whether or not it runs. The first step of backward gets its
  // departures at the end of forward.
  void depart(int step);
  void arrive(int step);
  // Call before a step runs. It also fetches what a step reads out of its planned order.
  void await(int step);
  // The host waits until it may change this weight.
  void await_on_host(SlotId weight);

  // Starts the copy of a gradient, and gives the tensor that it will fill.
  at::Tensor send(int step, const at::Tensor& gradient);
  // How far to run before waiting for that, so that the device has work meanwhile.
  [[nodiscard]] int horizon_of_send(int step) const;
  void await_send(int step);

  [[nodiscard]] const WeightChecksums& checksums() const { return checksums_; }

 private:
  using Copy = CopyEngine::Copy;

  [[nodiscard]] bool is_away(SlotId slot);
  void store(SlotId slot);
  void fetch(SlotId slot, int reader, int transfer);

  std::shared_ptr<Offloader> offloader_;
  std::shared_ptr<CopyEngine> engine_;
  const Executable& executable_;
  const Program& program_;
  Frame& frame_;
  std::shared_ptr<const HostBlock> block_;
  WeightChecksums checksums_;
  // By step: transfers, and for the last the steps of gradients.
  std::unordered_map<int, std::vector<int>> stores_, releases_, fetches_, sent_;
  std::unordered_map<SlotId, c10::IValue> homes_;  // Of the slots that have been fetched.
  std::unordered_map<SlotId, std::unique_ptr<Copy>> leaving_, arriving_;
  std::unordered_map<int, std::unique_ptr<Copy>> sending_;  // By step.
  // What the host has yet to wait for: by weight, and by the step of a gradient.
  std::unordered_map<int, std::shared_ptr<const c10::Event>> read_, written_;
};

// The input is a weight that the graph reads on a device, and its home is the host.
bool is_streamed(const Graph& graph, std::size_t input, const c10::IValue& given);

}  // namespace lowtide
