#pragma once

#include <set>
#include <vector>

#include "core/fusion/indexing.h"

namespace lowtide::fusion {

// The sizes of the innermost 0, 1, 2, ... axes of a loop. They stand for its extents, and the union
// of two such sets, if each member divides the next, refines both.
using Nesting = std::set<Size>;
bool is_chain(const Nesting& nesting);
Sizes extents_of(const Nesting& nesting);

// One part of one output or reduction, with the axes that walk over it.
struct Task {
  enum class Kind : std::uint8_t { kElement, kRow, kRowReduce, kColumnSum };

  Kind kind = Kind::kElement;
  TermId term = 0;    // What it stores.
  TermId source = 0;  // What it computes at each point: the term, or what that reduces.
  int buffer = 0;
  Sizes extents;
  Index index;       // Into the source.
  Affine target;     // Into the buffer.
  Size columns = 0;  // Of a reduction: the size of its inner axes.

  [[nodiscard]] Nesting nesting() const;
  // `finer` must include its own nesting.
  [[nodiscard]] Task refined(const Nesting& finer) const;
  // The same work, once for each row of a loop with that many columns.
  [[nodiscard]] Task per_row(Size row_length) const;
  // The one or two tasks that do the same work after the change. Throws Unfusable.
  [[nodiscard]] std::vector<Task> changed(const AxisChange& change) const;
};

Task output_task(TermId term, const Layout& layout, int buffer);
Task reduction_task(const Formula& formula, TermId term, int buffer);

}  // namespace lowtide::fusion
