#include "core/fusion/cuda_geometry.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace lowtide::fusion {
namespace {

using Kind = Instruction::Kind;
using std::int64_t;

constexpr int64_t kThreads = 256;
constexpr int64_t kMaxThreadsInRow = 512;
constexpr int64_t kMaxGridRows = 65535;
// For each multiprocessor. Column sums take fewer, since each block leaves a row of partial sums.
constexpr int64_t kBlocks = 64, kBlocksWithSums = 8;
// A shorter row of odd length takes fewer lanes instead of an edge.
constexpr int64_t kShortestWithEdge = 64;
// A loop without reductions streams over rows of this many packs, if that aligns its stores.
constexpr int64_t kShortestRealigned = 128;
constexpr int kUnitsInFlight = 4;  // For each thread that streams.
// With tiles, a warp then reads and writes runs of 64 bytes or more.
constexpr int64_t kThreadsAcrossTiles = 4;
constexpr std::size_t kMaxTransposed = 2;  // Each takes up to 64 registers.
constexpr int kMaxParts = 256;
// Shared memory comes out of the first-level cache, which loads in flight need too.
constexpr int kMostSharedBytes = 192 << 10;
constexpr int kDeclaredSharedBytes = 1 << 10;  // A bound on the prelude's, when streaming.

int64_t shared_limit(const CudaLimits& limits) {
  return std::min(limits.shared_bytes - kDeclaredSharedBytes, kMostSharedBytes);
}

int64_t count_of(const Loop& loop, Store::Kind kind) {
  return std::ssize(loop.stores_of(kind));
}

bool has_picks(const Loop& loop) {
  return std::ranges::count(loop.instructions, Kind::kRowPick, &Instruction::kind) > 0;
}

bool is_swept(const Loop& loop) {
  return loop.reduces_rows() || count_of(loop, Store::Kind::kRow) < std::ssize(loop.stores);
}

// Lanes outside a row compute on any values, which must not fail a check.
bool allows_edges(const Loop& loop) {
  return loop.row_axes + 1 == std::ssize(loop.extents) && loop.columns() >= kShortestWithEdge &&
         std::ranges::none_of(loop.instructions, [](const Instruction& instruction) {
           return instruction.by_column && instruction.kind == Kind::kMap &&
                  instruction.fn == Fn::kRequire;
         });
}

// As many as make a 16-byte access of the narrowest real type, if the last axis allows.
int lanes_of(const CudaAccesses& accesses, const Loop& loop) {
  int lanes = accesses.program().arithmetic == Type::kDouble ? 2 : 4;
  const auto consider = [&](const Access& access) {
    const bool has_run =
        access.strides.back() == 1 ||
        (access.strides.back() > 1 && loop.row_axes > 0 && access.strides[loop.row_axes - 1] == 1);
    if (has_run && width(accesses.type(access)) == 2) lanes = 8;
  };
  for (const Instruction& instruction : loop.instructions) {
    if (instruction.kind == Kind::kLoad) consider(instruction.access);
  }
  for (const Store& store : loop.stores) consider(store.access);
  if (loop.extents.back() % lanes == 0 || allows_edges(loop)) return lanes;
  while (loop.extents.back() % lanes != 0) lanes /= 2;
  return lanes;
}

Size packs_of(const CudaAccesses& accesses, const Loop& loop) {
  return ceil_div(loop.columns(), lanes_of(accesses, loop));
}

// The store to whose addresses packs should be moved, row by row, or -1. Loads can be shifted
// into place. Column sums need the same columns in each row.
int store_to_align(const CudaAccesses& accesses, const Loop& loop, int lanes) {
  if (count_of(loop, Store::Kind::kColumnSum) > 0) return -1;
  for (const int s : loop.stores_of(Store::Kind::kElement)) {
    const Access& access = loop.stores[s].access;
    if (accesses.units(access, lanes) == 0) continue;
    return !accesses.is_aligned(access, lanes) && allows_edges(loop) ? s : -1;
  }
  return -1;
}

Size column_sum_bytes(const CudaAccesses& accesses, const Loop& loop) {
  return count_of(loop, Store::Kind::kColumnSum) * packs_of(accesses, loop) *
         (lanes_of(accesses, loop) * width(accesses.program().arithmetic));
}

Size rows_of_blocks(const Size& needed, const Size& blocks, const Size& across) {
  if (across > std::numeric_limits<std::int32_t>::max()) {
    throw Unfusable("a loop is too wide for a grid");
  }
  return smaller(needed, smaller(ceil_div(blocks, across), kMaxGridRows));
}

void make_resident(const Loop& loop, const CudaLimits& limits, CudaGeometry& geometry) {
  const bool whole_rows = loop.reduces_rows();
  const bool has_sums = count_of(loop, Store::Kind::kColumnSum) > 0;
  int64_t across = whole_rows ? kMaxThreadsInRow : has_sums ? 32 : kThreads;  // A power of two.
  while (across > 1 && geometry.packs <= across / 2) across /= 2;
  const int64_t down = std::max<int64_t>(kThreads / across, 1);
  const Size grid_across = whole_rows ? Size(1) : ceil_div(geometry.packs, across);
  const int64_t blocks = limits.multiprocessors * (has_sums ? kBlocksWithSums : kBlocks);
  geometry.grid = {grid_across, rows_of_blocks(ceil_div(loop.rows(), down), blocks, grid_across)};
  geometry.block = {static_cast<unsigned>(across), static_cast<unsigned>(down)};
}

std::vector<int> transposed_loads(const CudaAccesses& accesses, const Loop& loop, int lanes) {
  if (loop.row_axes == 0 || loop.reduces_rows() || count_of(loop, Store::Kind::kColumnSum) > 0) {
    return {};
  }
  std::vector<int> found;
  for (int i = 0; std::cmp_less(i, loop.instructions.size()); ++i) {
    const Access& access = loop.instructions[i].access;
    if (loop.instructions[i].kind == Kind::kLoad && access.strides.back() > 1 &&
        access.strides[loop.row_axes - 1] == 1 && is_floating(accesses.type(access)) &&
        width(accesses.type(access)) * lanes >= kUnitBytes && found.size() < kMaxTransposed &&
        loop.extents[loop.row_axes - 1] >= kShortestWithEdge) {
      found.push_back(i);
    }
  }
  return found;
}

void make_tiled(const Loop& loop, const CudaLimits& limits, CudaGeometry& geometry) {
  const Size run = loop.extents[loop.row_axes - 1];
  const Size across = ceil_div(geometry.packs, kThreadsAcrossTiles);
  const int64_t down = kThreads / kThreadsAcrossTiles;
  geometry.tiles = loop.rows() / run * ceil_div(run, geometry.lanes);
  geometry.grid = {across, rows_of_blocks(ceil_div(geometry.tiles, down),
                                          limits.multiprocessors * kBlocks, across)};
  geometry.block = {kThreadsAcrossTiles, down};
}

// Chooses the group, and what the block's memory keeps from sweep to sweep.
void plan_loads(const CudaAccesses& accesses, const Loop& loop, const CudaLimits& limits,
                CudaGeometry& geometry) {
  std::vector<int> uses(loop.instructions.size());
  int widest = 1;
  int kept_bytes = 0;  // For each pack.
  for (const Sweeps::Sweep& sweep : plan_sweeps(loop, /*resident=*/false).sweeps) {
    int in_flight = 0;
    for (const int i : sweep.per_column) {
      const Instruction& load = loop.instructions[i];
      const int units = load.kind == Kind::kLoad ? accesses.units(load.access, geometry.lanes) : 0;
      in_flight += units;
      // What all rows share stays in the cache.
      if (units == 0 || (!load.by_row && loop.row_axes > 0) || ++uses[i] != 2) continue;
      geometry.kept.push_back(i);
      kept_bytes += units * kUnitBytes;
    }
    widest = std::max(widest, in_flight);
  }
  geometry.group = std::max(kUnitsInFlight / widest, 1);
  geometry.shared_bytes = column_sum_bytes(accesses, loop);
  if (kept_bytes == 0) return;
  const Size room = (shared_limit(limits) - geometry.shared_bytes) / kept_bytes;
  if (room * 2 < geometry.packs) {  // More blocks at a time are then worth more.
    geometry.kept.clear();
    return;
  }
  geometry.keeps_all = room >= geometry.packs;
  geometry.kept_packs = smaller(room, geometry.packs);
  geometry.shared_bytes += geometry.kept_packs * kept_bytes;
}

void make_streaming(const CudaAccesses& accesses, const Loop& loop, const CudaLimits& limits,
                    int parts, CudaGeometry& geometry) {
  geometry.resident = false;
  geometry.stores_parts = parts > 1;
  if (geometry.aligned_store >= 0) {
    geometry.has_edges = true;
    geometry.packs += 1;
  }
  plan_loads(accesses, loop, limits, geometry);
  const bool is_alone = geometry.shared_bytes * 2 > limits.shared_bytes;  // On its multiprocessor.
  int64_t threads = is_alone ? 2 * kMaxThreadsInRow : kMaxThreadsInRow;
  Size across = parts;
  if (!is_swept(loop)) {
    threads = 32;
  } else if (!loop.reduces_rows() && !has_picks(loop)) {
    threads = kShortestRealigned;
    across = ceil_div(geometry.packs, threads * kUnitsInFlight * 2);
  }
  const bool has_sums = count_of(loop, Store::Kind::kColumnSum) > 0;
  const int64_t blocks = limits.multiprocessors * (!has_sums ? kBlocks : is_alone ? 1 : 2);
  geometry.grid = {across, rows_of_blocks(loop.rows(), blocks, across)};
  geometry.block = {static_cast<unsigned>(threads), 1};
}

}  // namespace

int CudaAccesses::units(const Access& access, int lanes) const {
  return access.strides.back() == 1 ? width(type(access)) * lanes / kUnitBytes : 0;
}

bool CudaAccesses::is_aligned(const Access& access, int lanes) const {
  const int unit = std::min(lanes, kUnitBytes / width(type(access)));
  const auto is_whole = [&](Size count) { return count % unit == 0; };
  return access.strides.back() == 1 && is_whole(access.offset) &&
         std::all_of(access.strides.begin(), access.strides.end() - 1, is_whole) &&
         !(std::cmp_less(access.buffer, misaligned_.size()) && misaligned_[access.buffer]);
}

bool has_long_rows(const CudaAccesses& accesses, const Loop& loop) {
  return loop.reduces_rows() && packs_of(accesses, loop) > kMaxThreadsInRow;
}

// Splitting takes two more launches for each sweep, and keeps nothing between them.
int parts_of_rows(const CudaAccesses& accesses, const Loop& loop, const CudaLimits& limits) {
  if (!is_swept(loop) || packs_of(accesses, loop) * kUnitBytes <= 2 * shared_limit(limits) ||
      loop.rows() >= limits.multiprocessors) {
    return 1;
  }
  int parts = 2;
  while (parts < kMaxParts && loop.rows() * parts < 2 * limits.multiprocessors) parts *= 2;
  return parts;
}

bool holds_column_sums(const CudaAccesses& accesses, const Loop& loop, const CudaLimits& limits) {
  return count_of(loop, Store::Kind::kColumnSum) == 0 ||
         (lanes_of(accesses, loop) * width(accesses.program().arithmetic) >= kUnitBytes &&
          column_sum_bytes(accesses, loop) <= shared_limit(limits));
}

CudaGeometry geometry_of(const CudaAccesses& accesses, const Loop& loop, const CudaLimits& limits,
                         int parts) {
  const int lanes = lanes_of(accesses, loop);
  CudaGeometry geometry{.lanes = lanes,
                        .has_edges = loop.extents.back() % lanes != 0,
                        .packs = ceil_div(loop.columns(), lanes)};
  const int store = store_to_align(accesses, loop, lanes);
  const bool is_shortened = std::ranges::any_of(loop.instructions, [](const Instruction& each) {
    return each.kind == Kind::kRowExpSum || each.kind == Kind::kRowPick;
  });
  if (parts > 1 || is_shortened || has_long_rows(accesses, loop) ||
      (store >= 0 && !loop.reduces_rows() && geometry.packs >= kShortestRealigned)) {
    geometry.aligned_store = store;
    make_streaming(accesses, loop, limits, parts, geometry);
    return geometry;
  }
  if (!geometry.has_edges) geometry.transposed = transposed_loads(accesses, loop, lanes);
  if (geometry.transposed.empty()) {
    make_resident(loop, limits, geometry);
  } else {
    make_tiled(loop, limits, geometry);
  }
  return geometry;
}

}  // namespace lowtide::fusion
