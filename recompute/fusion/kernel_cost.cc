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
constexpr std::int64_t kLongRow = 1 << 16;
constexpr double kBusyRows = 64;

double traffic(const LoopProgram& program, const Loop& loop, const Access& access) {
  double bytes = width(program.buffers[access.buffer]);
  for (std::size_t a = 0; a < loop.extents.size(); ++a) {
    if (access.strides[a] != 0) bytes *= static_cast<double>(loop.extents[a]);
  }
  const bool is_scattered = access.strides.back() > 1 || loop.extents.back() < kShortRun;
  return is_scattered ? bytes * kScatteredFactor : bytes;
}

// A GPU gives one block to each row that is reduced, so a few long rows leave most of it idle.
double idling(const Loop& loop) {
  if (!loop.reduces_rows() || loop.columns() <= kLongRow) return 1;
  return std::max(1.0, kBusyRows / static_cast<double>(loop.rows()));
}

double cost_of(const LoopProgram& program, bool on_gpu) {
  double cost = kLaunch;
  for (const Loop& loop : program.loops) {
    const auto points = static_cast<double>(element_count(loop.extents));
    double work = 0;
    for (const Instruction& instruction : loop.instructions) {
      if (instruction.kind == Instruction::Kind::kLoad) {
        work += traffic(program, loop, instruction.access);
      } else if (instruction.by_row && instruction.by_column) {
        work += kPerInstruction * points;
      }
    }
    for (const Store& store : loop.stores) work += traffic(program, loop, store.access);
    cost += (kLaunch / 4) + (on_gpu ? work * idling(loop) : work);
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
