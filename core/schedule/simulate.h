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
  Bytes peak = 0;  // Step memory: inputs cost nothing, and gradients stay to the end.
  int peak_step = kNone;
  Bytes forward_peak = 0, backward_peak = 0;  // Both without bytes_between().
  Bytes stashed = 0;                  // On the device between the forward call and backward.
  Bytes stashed_outputs = 0;          // The part of that which is returned too.
  std::vector<ValueId> live_at_peak;  // Roots, largest first.
};

// Follows the runtime's allocations and frees. `scratch` is each node's workspace; empty for none.
MemoryForecast simulate(const Graph& graph, const Program& program, const Bindings& sizes,
                        const Usage& usage, const std::vector<Bytes>& scratch = {});

// The peaks that a program has with only some of its transfers, from one simulation.
class TransferEffects {
 public:
  // `bytes` are the storage_bytes().
  TransferEffects(const Graph& graph, const Program& program, std::vector<Bytes> bytes,
                  const Usage& usage, const std::vector<Bytes>& scratch);
  // `taken` is by transfer.
  [[nodiscard]] Bytes peak_with(const std::vector<bool>& taken) const;

  // The moments that a storage spends on the host, both inclusive.
  struct Absence {
    int first = 0, last = 0;
    Bytes bytes = 0;
  };

 private:
  std::vector<Bytes> changes_;  // By moment, with every transfer taken.
  std::vector<Absence> absences_;
};

// One allocation that the runtime makes. Results that overwrite it in turn extend its life.
struct LargeBlock {
  int step = kNone;         // That allocates it; kNone for a fetch from the host.
  SlotId slot = kNone;      // That first holds it; kNone for a workspace.
  int first = 0, last = 0;  // Both inclusive, on a scale that only orders them.
  Bytes bytes = 0;          // Unrounded.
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
