#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "core/memory/arena_plan.h"
#include "orttraining/memory/cuda_pool.h"
#include "orttraining/profiler/allocation_meter.h"

namespace lowtide {

// Measures the room that the work of this thread needs on a device, beside its results.
class WorkspaceMeter {
 public:
  explicit WorkspaceMeter(c10::Device device) : meter_(device), recorder_(device) {}

  // `results` are the sizes of those that were allocated, in order. On a GPU the figure includes
  // what fragmentation would waste within the arena.
  [[nodiscard]] Bytes bytes(std::span<const Bytes> results) const {
    const Bytes beyond = meter_.peak_bytes() - std::reduce(results.begin(), results.end());
    return workspace_window(recorder_.events(), results, std::max<Bytes>(beyond, 0));
  }

 private:
  AllocationMeter meter_;
  BlockRecorder recorder_;
};

}  // namespace lowtide
