#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "core/ir/expr.h"

namespace lowtide::budget {

// The memory level over a row of slots, each of which changes it. Queries take logarithmic time.
class LevelTree {
 public:
  // What a stretch of slots does to the level before it. The default is an empty stretch.
  struct Span {
    Bytes net = 0;                                      // The change once it has ended.
    Bytes top = std::numeric_limits<Bytes>::min() / 2;  // The highest change during it.
  };

  // `slots` is a power of two.
  explicit LevelTree(int slots = 1);

  [[nodiscard]] const Span& at(int slot) const { return spans_[slots_ + slot]; }
  // Queries see the change after the next settle().
  void set(int slot, Span span);
  void settle();

  [[nodiscard]] Bytes peak() const { return spans_[1].top; }
  [[nodiscard]] int peak_slot() const;  // The first one.
  [[nodiscard]] Bytes before(int slot) const;
  [[nodiscard]] Bytes highest(int first, int last) const;  // Both ends are inclusive.

 private:
  int slots_;
  std::vector<Span> spans_;  // A binary heap, with the slots as its leaves.
  std::vector<int> stale_;
  std::vector<std::uint8_t> is_stale_;
};

}  // namespace lowtide::budget
