#pragma once

#include <vector>

#include "core/graph.h"
#include "core/program.h"

namespace lowtide {

// What the caller does with a call's outputs. Both vectors are by output.
struct Usage {
  std::vector<bool> seeded;  // It gets a gradient.
  std::vector<bool> held;    // The caller holds it until backward has ended.
  // The parameters have gradients already, so each new one is added to its old one and freed.
  bool accumulating = false;
  bool operator==(const Usage&) const = default;
};

// Before any backward has been seen: the differentiable scalars are seeded and held, or, where
// there is none, every differentiable output.
Usage default_usage(const Graph& graph);

// The device whose memory is planned: the first one that is not the CPU, else "cpu".
std::string planned_device(const Graph& graph);

// What each storage takes on the planned device, with the allocator's rounding. By value.
std::vector<Bytes> storage_bytes(const Graph& graph, const Bindings& sizes);

struct MemoryForecast {
  Bytes peak = 0;  // Step memory: inputs cost nothing, and gradients stay to the end.
  int peak_step = kNone;
  Bytes stashed = 0;                  // Held between the forward call and backward.
  std::vector<ValueId> live_at_peak;  // Roots, largest first.
};

// Follows the runtime's allocations and frees. `scratch` is each node's workspace; empty for none.
MemoryForecast simulate(const Graph& graph, const Program& program, const Bindings& sizes,
                        const Usage& usage, const std::vector<Bytes>& scratch = {});

}  // namespace lowtide
