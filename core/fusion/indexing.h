#pragma once

#include <array>
#include <compare>
#include <exception>
#include <vector>

#include "core/fusion/formula.h"

// Positions in tensors, as functions of a loop's axes.
namespace lowtide::fusion {

inline constexpr std::size_t kMaxAxes = 8;

struct Affine {
  Size offset = 0;
  std::array<Size, kMaxAxes> steps{};  // By axis. None is negative.
  std::strong_ordering operator<=>(const Affine&) const = default;

  [[nodiscard]] Size highest(const Sizes& extents) const;
};

using Index = std::vector<Affine>;  // By dimension.

// Thrown where an index can be followed only if the loop's axes change.
struct AxisChange : std::exception {
  enum class Kind : std::uint8_t {
    kFactor,  // The axis must become two, the inner one of extent `at`.
    kCut,     // The positions before `at` and the others need loops of their own.
  };
  AxisChange(Kind kind, std::size_t axis, Size at) : kind(kind), axis(axis), at(at) {}

  Kind kind;
  std::size_t axis;
  Size at;
};

Affine flatten(const Index& index, const Sizes& strides, Size offset = 0);

// Each of these gives the index into an argument, from that into the term.
Index through_broadcast(const Index& index, const Sizes& argument_shape);
Index through_view(const Index& index, const Term& view, const Sizes& argument_shape,
                   const Sizes& extents);
// Changes `index`, and returns the part in which it lies.
TermId through_join(Index& index, const Term& join, const Formula& formula, const Sizes& extents);

}  // namespace lowtide::fusion
