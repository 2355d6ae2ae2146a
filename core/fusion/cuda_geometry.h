#pragma once

#include <array>
#include <vector>

#include "core/fusion/cuda_source.h"

namespace lowtide::fusion {

// The bytes of the widest access, and the unit of a block's memory.
inline constexpr int kUnitBytes = 16;

// How the threads of a launch share out a loop. A pack is the `lanes` columns that a thread takes
// at a time.
struct CudaGeometry {
  int lanes = 1;
  // Along the columns, and along the rows.
  std::array<Size, 2> grid{};
  std::array<unsigned, 2> block{};
  // Each thread has one pack of columns, so values stay in registers from sweep to sweep. Otherwise
  // a block streams over a row once for each sweep.
  bool resident = true;
  bool has_edges = false;  // A row's first or last pack may have lanes outside it.
  Size packs;              // In a row, at most.

  // Loads whose neighbours in memory are in the next row. If there are any, a thread takes a tile
  // of `lanes` rows, and loads each of its columns as a pack.
  std::vector<int> transposed;
  Size tiles;  // Along the rows.

  // If set, column sums go to this buffer, as [sum, block row, pack, lane], and not to their own.
  int partial_buffer = -1;
  Size partial_offset;
  // The three column stores are the mean, the squares around it and the count of a set of values.
  // Sets are merged, not added. In the end the first is stored as a sum, and the last not at all.
  bool merges_moments = false;

  // The rest is for streaming.
  int group = 1;  // Packs that a thread loads before it uses any.
  // If set, each row's packs begin so that this store is aligned.
  int aligned_store = -1;
  // The block's memory holds the column sums of all packs, and then the first `kept_packs` of each
  // of these loads, which several sweeps need.
  std::vector<int> kept;
  Size kept_packs;
  bool keeps_all = false;
  Size shared_bytes;
  // Each block along the columns stores its own part of the row's totals.
  bool stores_parts = false;
};

// What the accesses of a loop allow.
class CudaAccesses {
 public:
  // `misaligned` is as for plan_for_cuda(). Both must outlive this.
  CudaAccesses(const LoopProgram& program, const std::vector<bool>& misaligned)
      : program_(program), misaligned_(misaligned) {}

  [[nodiscard]] const LoopProgram& program() const { return program_; }
  [[nodiscard]] Type type(const Access& access) const { return program_.buffers[access.buffer]; }
  // The units that a pack fills, or zero if its lanes are apart or fill less than one.
  [[nodiscard]] int units(const Access& access, int lanes) const;
  // Each pack that begins at a multiple of `lanes` can move in aligned vectors.
  [[nodiscard]] bool is_aligned(const Access& access, int lanes) const;

 private:
  const LoopProgram& program_;
  const std::vector<bool>& misaligned_;
};

inline Size ceil_div(const Size& a, const Size& b) {
  return (a + b - 1) / b;
}

// It has row reductions, and a row does not fit in the registers of a block.
bool has_long_rows(const CudaAccesses& accesses, const Loop& loop);
// For a loop that reduces or picks in long rows. The blocks among which each row should be split.
int parts_of_rows(const CudaAccesses& accesses, const Loop& loop, const CudaLimits& limits);
// For the same loops. Whether a block can hold all column sums.
bool holds_column_sums(const CudaAccesses& accesses, const Loop& loop, const CudaLimits& limits);

// With `parts` above one, the loop must have one sweep, and store only its reductions.
CudaGeometry geometry_of(const CudaAccesses& accesses, const Loop& loop, const CudaLimits& limits,
                         int parts = 1);

}  // namespace lowtide::fusion
