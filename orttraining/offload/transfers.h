#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <unordered_map>
#include <vector>

#include "core/memory/offsets.h"
#include "core/schedule/program.h"
#include "orttraining/executor/frame.h"
#include "orttraining/offload/offloader.h"

// Carries out a program's transfers. Between the two halves, an offloaded slot holds a capsule with
// the tensor's layout and its share of a host block. The block is free once no such capsule is
// left.
namespace lowtide {

// The forward call's half.
class OffloadStores {
 public:
  // Takes the host block. If that fails, ends offload and throws AllocationError.
  OffloadStores(Offloader& offloader, const Executable& executable, const Program& program,
                const Bindings& symbols);

  // Call for each step in order, and last for the first step of backward.
  void before(int step, Frame& frame);

 private:
  void store(int transfer, Frame& frame);

  Offloader& offloader_;
  const Program& program_;
  c10::Device device_;
  Offloader::Lane lane_;
  std::vector<BufferRequest> requests_;  // By transfer.
  BlockLayout layout_;
  BlockCache::Loan block_;
  std::unordered_map<int, std::vector<int>> stores_, releases_;  // Transfers, by step.
  std::vector<std::unique_ptr<CopyEngine::Copy>> copies_;        // By transfer.
};

// One backward's half. The host keeps its copy for as long as the call's stash does.
class OffloadFetches {
 public:
  explicit OffloadFetches(const Program& program);

  // Call for each step in order, whether or not it runs.
  void before(int step, Frame& frame);
  // Call before a step reads the slot.
  void await(SlotId slot) { copies_.erase(slot); }

 private:
  std::unordered_map<int, std::vector<SlotId>> fetches_;  // By step.
  std::unordered_map<SlotId, std::unique_ptr<CopyEngine::Copy>> copies_;
};

}  // namespace lowtide
