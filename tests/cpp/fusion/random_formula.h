#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "core/fusion/formula.h"

namespace lowtide::fusion::testing {

using Elements = std::vector<double>;  // Of a term, in row-major order.

inline Sizes unflatten(std::int64_t flat, const Sizes& shape) {
  Sizes index(shape.size());
  for (std::size_t d = shape.size(); d-- > 0; flat /= shape[d]) index[d] = flat % shape[d];
  return index;
}

inline std::int64_t dot(const Sizes& index, const Sizes& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
}

// The row-major position in `shape` of what is broadcast to `index`.
inline std::int64_t broadcast_position(const Sizes& index, const Sizes& shape) {
  std::int64_t flat = 0;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    flat = flat * shape[d] + index[index.size() - shape.size() + d] % shape[d];
  }
  return flat;
}

inline double compute(Fn fn, const Elements& x) {
  // clang-format off
  switch (fn) {
    case Fn::kTanh: return std::tanh(x[0]);
    case Fn::kExp: return std::exp(x[0]);
    case Fn::kLog: return std::log(x[0]);
    case Fn::kSub: return x[0] - x[1];
    case Fn::kEqual: return x[0] == x[1] ? 1 : 0;
    case Fn::kDiv: return x[0] / x[1];
    case Fn::kAdd: return x[0] + x[1];
    case Fn::kMul: return x[0] * x[1];
    case Fn::kMax: return std::max(x[0], x[1]);
    case Fn::kLess: return x[0] < x[1] ? 1 : 0;
    case Fn::kWhere: return x[0] != 0 ? x[1] : x[2];
    default: throw Error("the checker has no such function");
  }
  // clang-format on
}

// Computes every term in full, with none of the index arithmetic that is under test.
inline std::vector<Elements> evaluate_naively(const Formula& formula,
                                              const std::vector<Elements>& inputs) {
  std::vector<Elements> all;
  for (const Term& term : formula.terms) {
    Elements own(element_count(term.shape), term.fn == Fn::kMax ? -HUGE_VAL : 0);
    const auto shape_of = [&](TermId id) { return formula.terms[id].shape; };
    Elements memory;
    if (term.kind == Term::Kind::kReduce || term.kind == Term::Kind::kView) {
      const Elements& source = all[term.arguments[0]];
      memory.resize(source.size());
      for (std::int64_t i = 0; i < std::ssize(source); ++i) {
        const Sizes index = unflatten(i, shape_of(term.arguments[0]));
        if (term.kind == Term::Kind::kView) {
          memory[dot(index, term.base_strides)] = source[i];
        } else {
          double& total = own[broadcast_position(index, term.shape)];
          total = compute(term.fn, {total, source[i]});
        }
      }
    }
    for (std::int64_t i = 0; i < std::ssize(own); ++i) {
      Sizes index = unflatten(i, term.shape);
      if (term.kind == Term::Kind::kInput) own[i] = inputs[term.number][i];
      if (term.kind == Term::Kind::kConstant) own[i] = term.value;
      if (term.kind == Term::Kind::kIndex) own[i] = static_cast<double>(i);
      if (term.kind == Term::Kind::kView) own[i] = memory[term.number + dot(index, term.strides)];
      if (term.kind == Term::Kind::kMap) {
        Elements x;
        for (const TermId id : term.arguments) {
          x.push_back(all[id][broadcast_position(index, shape_of(id))]);
        }
        own[i] = compute(term.fn, x);
      }
      if (term.kind != Term::Kind::kJoin) continue;
      auto part = term.arguments.begin();
      for (; index[term.number] >= shape_of(*part)[term.number]; ++part) {
        index[term.number] -= shape_of(*part)[term.number];
      }
      own[i] = all[*part][broadcast_position(index, shape_of(*part))];
    }
    all.push_back(std::move(own));
  }
  return all;
}

// A chain of maps, views, joins and reductions, with one or more results.
class RandomFormula {
 public:
  explicit RandomFormula(unsigned seed) : random_(seed) {
    static const std::vector<Sizes> shapes{{6, 4, 16},  {3, 5, 7},    {2, 3, 64},   {40, 2, 8},
                                           {1, 3, 520}, {3, 1, 1031}, {2, 1, 4104}, {4, 9, 1}};
    shape_ = shapes[below(std::ssize(shapes))];
    formula_.arithmetic = below(6) == 0 ? Type::kDouble : Type::kFloat;
    Array x = input(shape_);
    for (std::int64_t steps = 2 + below(3); steps > 0; --steps) {
      x = step(x);
      if (steps == 1 || below(4) == 0) output(x, Type::kFloat);
    }
    if (below(2) == 0)
      output(sum(x, below(2) == 0 ? std::vector{0, 1} : std::vector{2}), Type::kFloat);
    if (below(3) == 0) output(x * 2, Type::kBFloat16);
  }

  [[nodiscard]] const Formula& formula() const { return formula_; }

 private:
  std::int64_t below(std::int64_t end) { return static_cast<std::int64_t>(random_() % end); }

  Sizes dense_in_some_order(const Sizes& shape) {
    if (below(5) != 0) return dense_strides(shape);
    return {shape[1] * shape[2], 1, shape[1]};
  }

  Array input(const Sizes& shape) {
    constexpr std::array kTypes{Type::kFloat, Type::kFloat, Type::kBFloat16, Type::kHalf};
    Layout layout{kTypes[below(4)], shape, dense_in_some_order(shape)};
    if (below(6) == 0) layout.strides = dense_strides({shape[0], shape[1], shape[2] + 1});
    formula_.inputs.push_back(layout);
    return {
        formula_,
        {.kind = Term::Kind::kInput, .shape = shape, .number = std::ssize(formula_.inputs) - 1}};
  }

  void output(const Array& x, Type type) {
    formula_.outputs.push_back({type, x.shape(), dense_in_some_order(x.shape())});
    formula_.results.push_back(x.id());
  }

  Array sum(const Array& x, const std::vector<int>& dimensions) {
    const Array total = x.reduced(Fn::kAdd, dimensions, dense_strides(shape_));
    return total * (static_cast<double>(element_count(total.shape())) /
                    static_cast<double>(element_count(shape_)));
  }

  Array slice(const Array& x, std::int64_t first, std::int64_t length) {
    return {formula_,
            {.kind = Term::Kind::kView,
             .shape = {shape_[0], shape_[1], length},
             .arguments = {x.id()},
             .number = first,
             .strides = dense_strides(shape_),
             .base_strides = dense_strides(shape_)}};
  }

  Array step(const Array& x) {
    const std::int64_t length = shape_[2];
    switch (below(9)) {
      case 0:
        return x * input({1, 1, length}) + input({shape_[0], shape_[1], 1});
      case 1:
        return x + x.reduced(Fn::kMax, {2}, dense_strides(shape_)) * -1;
      case 2:
        return x * sum(x * x, {2});
      case 3:
        return x + sum(x, {0, 1});
      case 4:
        return x + sum(x, below(2) == 0 ? std::vector{0, 2} : std::vector{1});
      case 5:
        if (length < 2) return x + 1;
        return join({slice(x, length / 2, length - length / 2) * -1, slice(x, 0, length / 2)}, 2);
      case 6:
        return map(Fn::kTanh, {x.reshaped({shape_[0], shape_[1] * length})}).reshaped(shape_);
      case 7:
        return where(less(Array(formula_, {.kind = Term::Kind::kIndex, .shape = {length}}), 3), x,
                     input(shape_));
      default:
        return x + input(shape_);
    }
  }

  std::mt19937 random_;
  Sizes shape_;
  Formula formula_;
};

}  // namespace lowtide::fusion::testing
