#include "core/fusion/formula.h"

#include <algorithm>
#include <utility>

namespace lowtide::fusion {
namespace {

Sizes broadcast(Sizes a, Sizes b) {
  if (a.size() < b.size()) std::swap(a, b);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (std::size_t d = 0; d < a.size(); ++d) {
    if (a[d] != b[d] && a[d] != 1 && b[d] != 1) throw Unfusable("shapes do not broadcast");
    if (a[d] == 1) a[d] = b[d];
  }
  return a;
}

}  // namespace

Array::Array(Formula& formula, Term term)
    : formula_(&formula), id_(static_cast<TermId>(formula.terms.size())) {
  if (std::ranges::any_of(term.shape, [](Size size) { return size < 1; })) {
    throw Unfusable("a tensor is empty");
  }
  element_count(term.shape);
  formula.terms.push_back(std::move(term));
}

Array Array::constant(Real value) const {
  return {*formula_, {.kind = Term::Kind::kConstant, .value = value}};
}

Array Array::rounded(Type type) const {
  if (type == formula_->arithmetic || type == Type::kBool) return *this;
  const Fn fn = type == Type::kHalf       ? Fn::kToHalf
                : type == Type::kBFloat16 ? Fn::kToBFloat16
                                          : Fn::kToFloat;
  return map(fn, {*this});
}

Array Array::reshaped(const Sizes& shape) const {
  const Sizes before = this->shape();
  if (shape == before) return *this;
  if (element_count(shape) != element_count(before)) throw Unfusable("a reshape loses elements");
  return {*formula_,
          {.kind = Term::Kind::kView,
           .shape = shape,
           .arguments = {id_},
           .strides = dense_strides(shape),
           .base_strides = dense_strides(before)}};
}

Array Array::expanded(const Sizes& shape) const {
  const Sizes before = this->shape();
  if (shape == before) return *this;
  if (broadcast(before, shape) != shape) throw Unfusable("a shape does not expand");
  const Sizes base_strides = dense_strides(before);
  Sizes strides(shape.size() - before.size());
  for (std::size_t d = 0; d < before.size(); ++d) {
    strides.push_back(before[d] == 1 ? Size() : base_strides[d]);
  }
  return {*formula_,
          {.kind = Term::Kind::kView,
           .shape = shape,
           .arguments = {id_},
           .strides = std::move(strides),
           .base_strides = base_strides}};
}

Array Array::reduced(Fn fn, const std::vector<int>& dimensions, Sizes strides) const {
  Sizes kept = shape();
  if (strides.size() != kept.size()) throw Unfusable("a reduction has the wrong rank");
  for (const int d : dimensions) kept.at(d) = 1;
  if (kept == shape()) return *this;
  return {*formula_,
          {.kind = Term::Kind::kReduce,
           .shape = std::move(kept),
           .arguments = {id_},
           .fn = fn,
           .strides = std::move(strides)}};
}

Array map(Fn fn, const std::vector<Array>& arguments) {
  Term term{.kind = Term::Kind::kMap, .fn = fn};
  for (const Array& argument : arguments) {
    term.shape = broadcast(std::move(term.shape), argument.shape());
    term.arguments.push_back(argument.id());
  }
  return {arguments.front().formula(), std::move(term)};
}

Array join(const std::vector<Array>& parts, int dimension) {
  Term term{.kind = Term::Kind::kJoin, .shape = parts.at(0).shape(), .number = dimension};
  Size length = 0;
  for (const Array& part : parts) {
    Sizes shape = part.shape();
    if (shape.size() != term.shape.size()) throw Unfusable("parts have different ranks");
    length += std::exchange(shape.at(dimension), term.shape.at(dimension));
    if (shape != term.shape) throw Unfusable("parts have different shapes");
    term.arguments.push_back(part.id());
  }
  term.shape[dimension] = length;
  return {parts.front().formula(), std::move(term)};
}

}  // namespace lowtide::fusion
