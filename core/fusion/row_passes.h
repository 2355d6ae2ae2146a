#pragma once

#include <vector>

#include "core/fusion/loop_program.h"

// Rewrites of a loop whose rows are too long for a GPU's registers.
namespace lowtide::fusion {

// Finds a softmax's sum in the sweep of its maximum, and reads a label's score without a sweep.
void shorten_sweeps(Loop& loop);

// Where `totals`, instructions with one value for each row, lie in a scratch buffer.
struct RowTotals {
  std::vector<int> instructions;
  int buffer = 0;
  Size offset = 0;
  int parts = 1;  // Values for each row, side by side.

  // Of the first part of total number `k`.
  [[nodiscard]] Access access(const Loop& loop, int k) const;
  [[nodiscard]] Size elements(const Loop& loop) const;
};

// The loop that stores the totals and nothing else.
Loop storing(Loop loop, const RowTotals& totals);
// The loop that combines the parts of `parted`, all of them reductions, into `whole`.
Loop combining(const Loop& loop, const RowTotals& parted, const RowTotals& whole);
// The loop that loads the totals instead of computing them.
Loop loading(Loop loop, const RowTotals& totals);

}  // namespace lowtide::fusion
