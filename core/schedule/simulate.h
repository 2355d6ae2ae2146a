#pragma once

#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/program.h"

namespace lowtide {

// The weights that an optimizer steps in backward. Autograd gets such a weight's gradient once no
// step reads the weight any more; then the optimizer runs, and the gradient is freed.
struct Stepping {
  std::vector<bool> inputs;  // By input, or empty.
  double workspace = 0;      // Of the optimizer, as a multiple of the gradient's size.

  [[nodiscard]] bool covers(int input) const { return !inputs.empty() && inputs[input]; }
  [[nodiscard]] Bytes workspace_for(Bytes gradient) const {
    return static_cast<Bytes>(workspace * static_cast<double>(gradient));
  }
  bool operator==(const Stepping&) const = default;
};

// What the caller does with a call's outputs. Both vectors are by output.
struct Usage {
  std::vector<bool> seeded;  // It gets a gradient.
  std::vector<bool> held;    // The caller holds it until backward has ended.
  // The parameters have gradients already, so each new one is added to its old one and freed.
  bool accumulating = false;
  Stepping stepping;
  // What the caller, or later segments, take between this graph's forward and its backward.
  Bytes between = 0;
  // The caller also takes this multiple of the outputs that it differentiates, as its loss does. A
  // lazy output has no bytes. Where none is differentiated, those that it holds count.
  double copies = 0;
  Bytes beside = 0;  // What it leaves allocated during backward.
  // By input, or empty: its home is the host. It takes device memory from each of its fetches on,
  // and its gradient leaves the device.
  std::vector<bool> streamed;
  bool is_capped = false;  // The allocator may reserve no more than the budget, however small.

  [[nodiscard]] bool streams(int input) const { return !streamed.empty() && streamed[input]; }
  bool operator==(const Usage&) const = default;
};

// Before any backward has been seen: the differentiable scalars are seeded and held, or, where
// there is none, every differentiable output.
Usage default_usage(const Graph& graph, Stepping stepping = {});

// The outputs that Usage::copies is a multiple of. `bytes` are the storage_bytes().
Bytes copied_bytes(const Graph& graph, const std::vector<Bytes>& bytes, const Usage& usage);
// All that is taken between the two passes.
Bytes bytes_between(const Graph& graph, const std::vector<Bytes>& bytes, const Usage& usage);

// The node hands over a gradient that stays to the end of the step.
bool leaves_gradient(const Graph& graph, const Node& node, const Usage& usage);

// The device whose memory is planned: the first one that is not the CPU, else "cpu".
std::string planned_device(const Graph& graph);

// PyTorch's CUDA allocator rounds every request up to this.
constexpr Bytes cuda_block_bytes(Bytes requested) {
  constexpr Bytes kUnit = 512;
  return (requested + kUnit - 1) / kUnit * kUnit;
}

// What each storage takes on the planned device, with the allocator's rounding. By value.
std::vector<Bytes> storage_bytes(const Graph& graph, const Bindings& sizes);

struct MemoryForecast {
  Bytes peak = 0;  // Step memory: resident inputs cost nothing, and their gradients stay.
  int peak_step = kNone;
  Bytes forward_peak = 0, backward_peak = 0;  // Both without bytes_between().
  Bytes stashed = 0;                  // On the device between the forward call and backward.
  Bytes stashed_outputs = 0;          // The part of that which is returned too.
  std::vector<ValueId> live_at_peak;  // Roots, largest first.
};

// Follows the runtime's allocations and frees. `scratch` is each node's workspace; empty for none.
MemoryForecast simulate(const Graph& graph, const Program& program, const Bindings& sizes,
                        const Usage& usage, const std::vector<Bytes>& scratch = {});

// Time is counted in moments: the steps, with one more where the forward call returns.
struct Occupancy {
  static constexpr int kForever = INT32_MAX;

  std::vector<Bytes> levels;  // By moment.
  std::vector<int> deaths;    // By storage slot: the last moment that needs it, or kNone.
  std::vector<bool> runs;     // By step.
};

// What simulate() takes its peak from. `bytes` are the storage_bytes().
Occupancy occupancy(const Graph& graph, const Program& program, std::vector<Bytes> bytes,
                    const Usage& usage, const std::vector<Bytes>& scratch);

// One allocation that the runtime makes. Results that overwrite it in turn extend its life.
struct LargeBlock {
  int step = kNone;         // That allocates it; kNone for a fetch from the host.
  SlotId slot = kNone;      // That first holds it; kNone for a workspace.
  int first = 0, last = 0;  // Both inclusive, on a scale that only orders them.
  Bytes bytes = 0;          // Unrounded.
  int transfer = kNone;     // Of the program's, if it is a fetch.
};

struct BlockForecast {
  std::vector<LargeBlock> blocks;  // In the order of allocation, with a step's workspace last.
  Bytes peak = 0;                  // As simulate() gives it.
  Bytes rest = 0;                  // The peak of all that is not among the blocks.
};

// The blocks of more than `least` bytes behind what simulate() counts.
BlockForecast forecast_blocks(const Graph& graph, const Program& program, const Bindings& sizes,
                              const Usage& usage, const std::vector<Bytes>& scratch, Bytes least);

}  // namespace lowtide
