#include "core/fusion/cuda_source.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/fusion/cuda_kernel.h"

namespace lowtide::fusion {
namespace {

using std::int64_t;

constexpr int64_t kThreads = 256;
constexpr int64_t kMaxThreadsInRow = 512;
constexpr int64_t kMaxGridRows = 65535;
// For each multiprocessor. Column sums take fewer, since each block leaves a row of partial sums.
constexpr int64_t kBlocks = 64, kBlocksWithSums = 8;

Size ceil_div(const Size& a, const Size& b) {
  return (a + b - 1) / b;
}

// As many as make a 16-byte access of the narrowest real type, if the last axis allows.
int lanes_of(const LoopProgram& program, const Loop& loop) {
  int lanes = program.arithmetic == Type::kDouble ? 2 : 4;
  const auto consider = [&](const Access& access) {
    if (access.strides.back() == 1 && width(program.buffers[access.buffer]) == 2) lanes = 8;
  };
  for (const Instruction& instruction : loop.instructions) {
    if (instruction.kind == Instruction::Kind::kLoad) consider(instruction.access);
  }
  for (const Store& store : loop.stores) consider(store.access);
  while (loop.extents.back() % lanes != 0) lanes /= 2;
  return lanes;
}

CudaGeometry geometry_of(const LoopProgram& program, const Loop& loop, int multiprocessors) {
  const int lanes = lanes_of(program, loop);
  const Size packs = loop.columns() / lanes;
  const bool whole_rows = loop.reduces_rows();
  const bool has_sums = !loop.stores_of(Store::Kind::kColumnSum).empty();
  const int64_t widest = whole_rows ? kMaxThreadsInRow : has_sums ? 32 : kThreads;
  int64_t across = widest;  // A power of two.
  while (across > 1 && packs <= across / 2) across /= 2;
  const int64_t down = std::max<int64_t>(kThreads / across, 1);
  const Size grid_across = whole_rows ? Size(1) : ceil_div(packs, across);
  const int64_t blocks = multiprocessors * (has_sums ? kBlocksWithSums : kBlocks);
  const Size grid_down =
      smaller(ceil_div(loop.rows(), down), smaller(ceil_div(blocks, grid_across), kMaxGridRows));
  if (grid_across > std::numeric_limits<std::int32_t>::max())
    throw Unfusable("a loop is too wide for a grid");
  return {.lanes = lanes,
          .grid = {grid_across, grid_down},
          .block = {static_cast<unsigned>(across), static_cast<unsigned>(down)},
          .resident = !whole_rows || packs <= across};
}

// Adds up the partial sums that `loop` left, in a fixed order.
Loop summing_loop(const Loop& loop, const CudaGeometry& geometry) {
  const Size parts = geometry.grid[1];
  Loop sum{.extents = {parts}, .row_axes = 1};
  sum.extents.insert(sum.extents.end(), loop.extents.begin() + loop.row_axes, loop.extents.end());
  for (const int s : loop.stores_of(Store::Kind::kColumnSum)) {
    const auto k = static_cast<int>(sum.stores.size());
    sum.instructions.push_back({.kind = Instruction::Kind::kLoad,
                                .access = {geometry.partial_buffer, k * parts * loop.columns(),
                                           dense_strides(sum.extents)},
                                .by_row = true,
                                .by_column = true});
    Access access = loop.stores[s].access;
    access.strides.erase(access.strides.begin(), access.strides.begin() + loop.row_axes);
    access.strides.insert(access.strides.begin(), 0);
    sum.stores.push_back({Store::Kind::kColumnSum, k, std::move(access)});
  }
  return sum;
}

}  // namespace

CudaPlan plan_for_cuda(LoopProgram program, const std::vector<bool>& misaligned,
                       int multiprocessors) {
  const auto partial_buffer = static_cast<int>(program.buffers.size());
  program.buffers.push_back(program.arithmetic);
  CudaPlan plan;
  for (const Loop& loop : program.loops) {
    CudaGeometry geometry = geometry_of(program, loop, multiprocessors);
    const auto sums = std::ssize(loop.stores_of(Store::Kind::kColumnSum));
    if (sums > 0 && (geometry.grid[1] > 1 || !geometry.resident)) {
      geometry.partial_buffer = partial_buffer;
      plan.partial_sums = larger(plan.partial_sums, sums * geometry.grid[1] * loop.columns());
    }
    plan.launches.push_back(write_cuda_kernel(program, loop, geometry, misaligned));
    if (geometry.partial_buffer < 0) continue;
    const CudaGeometry tall{.grid = {ceil_div(loop.columns(), 16), 1}, .block = {16, 32}};
    plan.launches.push_back(write_cuda_kernel(program, summing_loop(loop, geometry), tall, {}));
  }
  return plan;
}

}  // namespace lowtide::fusion
