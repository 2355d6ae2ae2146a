#pragma once

#include <memory>
#include <vector>

#include "core/memory/arena_plan.h"
#include "recompute/step/goal.h"
#include "recompute/step/variant.h"

namespace lowtide {

// One call, in the terms of the captured graph.
struct Request {
  Bindings sizes;  // Those that are known. Each variant completes them.
  Usage usage;
  std::vector<bool> built;  // By output: if it is lazy, the caller computes all of it.
  Bytes workspace = 0;      // What a matrix product is known to take before it is measured.
  // Beside the goal, a limit on the memory that measuring an op may take.
  Bytes room = kUnlimitedBytes;
};

// How one call runs. All that it points to is immutable, so it stays valid whatever is planned
// later.
struct PlannedCall {
  std::shared_ptr<const Variant> variant;
  std::shared_ptr<const LoweredPlan> plan;
  Bytes peak = 0;      // With `built`.
  Bytes built = 0;     // See Variant::built_bytes().
  Bytes held = 0;      // Between its two passes.
  double seconds = 0;  // With `transfer_seconds`.
  double transfer_seconds = 0;
  std::shared_ptr<const ArenaPlan> arena;  // If set, `peak` is by its count.

  [[nodiscard]] const Graph& graph() const { return variant->graph(); }
};

}  // namespace lowtide
