#include "recompute/fusion/kernel_cost.h"

#include <algorithm>

#include "core/fusion/decompose.h"
#include "core/fusion/loop_program.h"
#include "recompute/roofline.h"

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

double cost_of(const LoopProgram& program) {
  double cost = kLaunch;
  for (const Loop& loop : program.loops) {
    const auto points = static_cast<double>(element_count(loop.extents));
    cost += kLaunch / 4;
    for (const Instruction& instruction : loop.instructions) {
      if (instruction.kind == Instruction::Kind::kLoad) {
        cost += traffic(program, loop, instruction.access);
      } else if (instruction.by_row && instruction.by_column) {
        cost += kPerInstruction * points;
      }
    }
    for (const Store& store : loop.stores) cost += traffic(program, loop, store.access);
  }
  return cost;
}

}  // namespace

std::optional<double> kernel_cost(const Graph& graph, const NodeGroups& groups,
                                  const std::vector<NodeId>& members) {
  try {
    return cost_of(lower_to_loops(decompose(graph, groups.partition(members), groups.sizes())));
  } catch (const Unfusable&) {
    return {};
  }
}

double library_cost(const Graph& graph, const NodeGroups& groups, NodeId node) {
  return 2 * (kLaunch + work_of(graph, node, groups.sizes()).bytes);
}

}  // namespace lowtide::fusion
