#include "recompute/fusion/kernel_cost.h"

#include <algorithm>

#include "core/fusion/decompose.h"
#include "core/fusion/loop_program.h"
#include "recompute/cost/roofline.h"

namespace lowtide::fusion {
namespace {

constexpr double kLaunch = 64 << 10;
constexpr double kPerInstruction = 0.15;  // For each element.
constexpr double kScatteredFactor = 3;    // Neighbours in the loop are not neighbours in memory.
constexpr std::int64_t kShortRun = 8;     // Vectors go unused along a shorter innermost axis.

double traffic(const LoopProgram& program, const Loop& loop, const Access& access) {
  double bytes = width(program.buffers[access.buffer]);
  for (std::size_t a = 0; a < loop.extents.size(); ++a) {
    if (access.strides[a] != 0) bytes *= static_cast<double>(loop.extents[a]);
  }
  const bool is_scattered = access.strides.back() > 1 || loop.extents.back() < kShortRun;
  return is_scattered ? bytes * kScatteredFactor : bytes;
}

// How often an instruction runs.
double points_of(const Loop& loop, const Instruction& instruction) {
  const bool sweeps = instruction.by_column || instruction.reduces();
  return (instruction.by_row ? static_cast<double>(loop.rows()) : 1) *
         (sweeps ? static_cast<double>(loop.columns()) : 1);
}

double cost_of(const LoopProgram& program, bool on_gpu) {
  double cost = kLaunch;
  for (const Loop& loop : program.loops) {
    double bytes = 0;
    double arithmetic = 0;
    for (const Instruction& instruction : loop.instructions) {
      if (instruction.kind == Instruction::Kind::kLoad) {
        bytes += traffic(program, loop, instruction.access);
      } else {
        arithmetic += kPerInstruction * points_of(loop, instruction);
      }
    }
    for (const Store& store : loop.stores) bytes += traffic(program, loop, store.access);
    // While some of a GPU's threads wait for memory, others compute.
    cost += (kLaunch / 4) + (on_gpu ? std::max(bytes, arithmetic) : bytes + arithmetic);
  }
  return cost;
}

}  // namespace

std::optional<double> KernelCosts::of(const std::vector<NodeId>& members) {
  const Partition partition = groups_.partition(members);
  const auto [known, is_new] = known_.try_emplace(keys_(partition));
  if (!is_new) return known->second;
  try {
    const LoopProgram program = lower_to_loops(decompose(graph_, partition, groups_.sizes()));
    known->second = cost_of(program, graph_.values[partition.results.front()].device != "cpu");
  } catch (const Unfusable&) {
    return {};
  }
  return known->second;
}

double library_cost(const Graph& graph, const NodeGroups& groups, NodeId node) {
  return 2 * (kLaunch + work_of(graph, node, groups.sizes()).bytes);
}

}  // namespace lowtide::fusion
