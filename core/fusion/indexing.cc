#include "core/fusion/indexing.h"

#include <algorithm>

namespace lowtide::fusion {

Size Affine::highest(const Sizes& extents) const {
  Size position = offset;
  for (std::size_t a = 0; a < extents.size(); ++a) position += steps[a] * (extents[a] - 1);
  return position;
}

Affine flatten(const Index& index, const Sizes& strides, Size offset) {
  Affine flat{.offset = offset};
  for (std::size_t d = 0; d < index.size(); ++d) {
    flat.offset += index[d].offset * strides[d];
    for (std::size_t a = 0; a < kMaxAxes; ++a) flat.steps[a] += index[d].steps[a] * strides[d];
  }
  return flat;
}

Index through_broadcast(const Index& index, const Sizes& argument_shape) {
  Index result(index.end() - std::ssize(argument_shape), index.end());
  for (std::size_t d = 0; d < result.size(); ++d) {
    if (argument_shape[d] == 1) result[d] = {};
  }
  return result;
}

Index through_view(const Index& index, const Term& view, const Sizes& argument_shape,
                   const Sizes& extents) {
  Affine left = flatten(index, view.strides, view.number);
  Index result(argument_shape.size());
  for (const int d : memory_order(argument_shape, view.base_strides)) {
    const Size stride = view.base_strides[d];
    const Size size = argument_shape[d];
    result[d].offset = left.offset / stride;
    left.offset %= stride;
    for (std::size_t a = 0; a < extents.size(); ++a) {
      if (left.steps[a] < stride || left.steps[a] % stride != 0) continue;
      const Size step = result[d].steps[a] = left.steps[a] / stride;
      left.steps[a] = 0;
      if (step * (extents[a] - 1) >= size && size % step == 0 && size > step &&
          extents[a] % (size / step) == 0) {
        throw AxisChange{AxisChange::Kind::kFactor, a, size / step};
      }
    }
  }
  bool fits = left == Affine{};
  for (std::size_t d = 0; d < result.size(); ++d) {
    fits = fits && result[d].offset >= 0 && result[d].highest(extents) < argument_shape[d];
  }
  if (!fits) throw Unfusable("a view cuts across the dimensions of its base");
  return result;
}

TermId through_join(Index& index, const Term& join, const Formula& formula, const Sizes& extents) {
  Affine& position = index[join.number];
  for (const TermId part : join.arguments) {
    const Size length = formula.terms[part].shape[join.number];
    if (position.highest(extents) < length) return part;
    if (position.offset < length) {
      const auto axis = std::ranges::max_element(position.steps) - position.steps.begin();
      const Size at = (length - position.offset) / position.steps[axis];
      if (at == 0 || at >= extents[axis]) break;
      throw AxisChange{AxisChange::Kind::kCut, static_cast<std::size_t>(axis), at};
    }
    position.offset -= length;
  }
  throw Unfusable("a loop cuts across the parts of a concatenation");
}

}  // namespace lowtide::fusion
