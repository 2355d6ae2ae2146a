#pragma once

#include <span>
#include <vector>

#include "core/fusion/loop_program.h"

namespace lowtide::fusion {

// A loop that the CPU runs one tile at a time: each instruction works on a whole tile, which stays
// in the first-level cache, so that interpreting costs little and nothing is compiled.
class TiledLoop {
 public:
  // The program must outlive this.
  TiledLoop(const LoopProgram& program, const Loop& loop);

  // Runs on PyTorch's threads. Returns false if a kRequire failed.
  [[nodiscard]] bool run(std::span<void* const> buffers) const;

 private:
  template <typename T>
  class Worker;
  template <typename T>
  [[nodiscard]] bool run_as(std::span<void* const> buffers) const;
  void assign_registers();

  const LoopProgram& program_;
  const Loop& loop_;
  std::int64_t columns_, tile_rows_, tile_columns_;
  std::int64_t stretches_;  // Of columns, in a row.
  bool resident_;
  Sweeps sweeps_;
  std::vector<int> registers_;          // By instruction that varies by column.
  std::vector<const Store*> store_of_;  // By map whose result is an output.
  std::vector<bool> is_read_once_;      // By instruction.
  int register_count_ = 0;
};

}  // namespace lowtide::fusion
