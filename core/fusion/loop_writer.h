#pragma once

#include <exception>
#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/fusion/loop_program.h"
#include "core/fusion/task.h"

namespace lowtide::fusion {

// A term that some loops put in a buffer.
struct Stored {
  int buffer = 0;
  Sizes strides;
  int last_loop = 0;
};

// Thrown where a task needs a reduction that no earlier loop, and no earlier sweep, has finished.
struct NotReady : std::exception {};

// Writes the instructions of one loop. Each stored element is traced back to loads, so that views,
// broadcasts and concatenations cost nothing but index arithmetic.
class LoopWriter {
 public:
  // `number` is the loop's place in the program. `stored` must have every reduction that is read.
  LoopWriter(const Formula& formula, const std::unordered_map<TermId, Stored>& stored, int number,
             Sizes extents);

  // The task must have the loop's extents. Throws AxisChange, NotReady or Unfusable.
  void add(const Task& task);
  // With the stores that `is_wanted` accepts, by buffer, and the fewest axes. `columns` is the size
  // of the inner axes, or zero if no task cares.
  Loop finish(Size columns, const std::vector<bool>& is_wanted) &&;

 private:
  int value_at(TermId id, const Index& index);
  int compute(TermId id, const Index& index);
  int load(int buffer, const Affine& position);
  int apply(Fn fn, std::vector<int> arguments);
  int append(Instruction instruction);
  [[nodiscard]] Access access(int buffer, const Affine& position) const;

  const Formula& formula_;
  const std::unordered_map<TermId, Stored>& stored_;
  int number_;
  Loop loop_;
  std::map<std::pair<TermId, Index>, int> values_;
  std::map<std::pair<int, Affine>, int> contents_;  // By buffer: loads and row reductions.
  std::map<std::pair<Fn, std::vector<int>>, int> results_;
};

}  // namespace lowtide::fusion
