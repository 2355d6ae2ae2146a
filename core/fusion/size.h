#pragma once

#include <bit>
#include <compare>
#include <concepts>
#include <cstdint>

namespace lowtide::fusion {

class SizeTrace;

// A size, stride or offset. One that depends on the inputs of a SizeTrace records there each
// operation on it. Whatever leaves this type, as a comparison's answer or as a plain integer,
// becomes a guard of the trace. So code that computes with Size needs no care to be replayed
// soundly: a needless conversion only narrows the inputs that the trace holds for.
class Size {
 public:
  using Function = std::int64_t (*)(std::int64_t, std::int64_t);

  Size(std::int64_t value = 0) : value_(value) {}  // NOLINT(google-explicit-constructor)

  operator std::int64_t() const {  // NOLINT(google-explicit-constructor)
    if (step_ != nullptr) step_->is_guard = true;
    return value_;
  }

  // `function` must depend on nothing but its arguments.
  static Size apply(Function function, const Size& a, const Size& b = {}) {
    const std::int64_t value = function(a.value_, b.value_);
    return a.step_ == nullptr && b.step_ == nullptr ? Size(value) : record(function, a, b, value);
  }

  // It has this value for all inputs.
  [[nodiscard]] bool is_constant(std::int64_t value) const {
    return step_ == nullptr && value_ == value;
  }

 private:
  friend class SizeTrace;

  struct Step {
    SizeTrace* trace;
    int index;
    std::int64_t value;           // When it was recorded.
    Function function = nullptr;  // Null for an input or a constant.
    int a = 0, b = 0;             // Earlier steps.
    bool is_guard = false;        // The trace holds only where the step gives `value` again.
  };

  explicit Size(Step& step) : value_(step.value), step_(&step) {}
  static Size record(Function function, const Size& a, const Size& b, std::int64_t value);

  std::int64_t value_;
  Step* step_ = nullptr;  // Null for a constant.
};

template <typename T>
concept SizeOrInteger = std::same_as<T, Size> || std::integral<T>;

// The operators are templates so that they match better than the built-in ones.
template <typename A, typename B>
concept SizeOperands =
    SizeOrInteger<A> && SizeOrInteger<B> && !(std::integral<A> && std::integral<B>);

namespace size_functions {

using std::int64_t;

inline Size add(const Size& a, const Size& b) {
  if (a.is_constant(0) || b.is_constant(0)) return a.is_constant(0) ? b : a;
  return Size::apply([](int64_t x, int64_t y) { return x + y; }, a, b);
}
inline Size subtract(const Size& a, const Size& b) {
  return Size::apply([](int64_t x, int64_t y) { return x - y; }, a, b);
}
inline Size multiply(const Size& a, const Size& b) {
  if (a.is_constant(0) || b.is_constant(1)) return a;
  if (b.is_constant(0) || a.is_constant(1)) return b;
  return Size::apply([](int64_t x, int64_t y) { return x * y; }, a, b);
}
inline Size divide(const Size& a, const Size& b) {
  return a.is_constant(0) ? a : Size::apply([](int64_t x, int64_t y) { return x / y; }, a, b);
}
inline Size remainder(const Size& a, const Size& b) {
  return a.is_constant(0) ? a : Size::apply([](int64_t x, int64_t y) { return x % y; }, a, b);
}
inline bool is_equal(const Size& a, const Size& b) {
  return int64_t{Size::apply([](int64_t x, int64_t y) -> int64_t { return x == y; }, a, b)} != 0;
}
inline bool is_less(const Size& a, const Size& b) {
  return int64_t{Size::apply([](int64_t x, int64_t y) -> int64_t { return x < y; }, a, b)} != 0;
}
inline std::strong_ordering compare(const Size& a, const Size& b) {
  if (is_equal(a, b)) return std::strong_ordering::equal;
  return is_less(a, b) ? std::strong_ordering::less : std::strong_ordering::greater;
}

}  // namespace size_functions

#define LOWTIDE_SIZE_OPERATOR(op, result)    \
  template <typename A, typename B>          \
    requires SizeOperands<A, B>              \
  auto operator op(const A& a, const B& b) { \
    using namespace size_functions;          \
    return result;                           \
  }
#define LOWTIDE_SIZE_ARITHMETIC(op, function)    \
  LOWTIDE_SIZE_OPERATOR(op, function(a, b))      \
  template <SizeOrInteger B>                     \
  Size& operator op## = (Size & a, const B& b) { \
    return a = a op b;                           \
  }
LOWTIDE_SIZE_ARITHMETIC(+, add)
LOWTIDE_SIZE_ARITHMETIC(-, subtract)
LOWTIDE_SIZE_ARITHMETIC(*, multiply)
LOWTIDE_SIZE_ARITHMETIC(/, divide)
LOWTIDE_SIZE_ARITHMETIC(%, remainder)
LOWTIDE_SIZE_OPERATOR(<=>, compare(a, b))
LOWTIDE_SIZE_OPERATOR(<, is_less(a, b))
LOWTIDE_SIZE_OPERATOR(>, is_less(b, a))
LOWTIDE_SIZE_OPERATOR(<=, !is_less(b, a))
LOWTIDE_SIZE_OPERATOR(>=, !is_less(a, b))
#undef LOWTIDE_SIZE_ARITHMETIC
#undef LOWTIDE_SIZE_OPERATOR

template <SizeOrInteger B>
bool operator==(const Size& a, const B& b) {
  return size_functions::is_equal(a, b);
}

// Unlike std::min and std::max, these leave no guard on which argument was taken.
inline Size smaller(const Size& a, const Size& b) {
  return Size::apply([](std::int64_t x, std::int64_t y) { return x < y ? x : y; }, a, b);
}
inline Size larger(const Size& a, const Size& b) {
  return Size::apply([](std::int64_t x, std::int64_t y) { return x < y ? y : x; }, a, b);
}

// A double that a trace follows, as it does a Size.
struct Real {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Real(double value = 0) : bits(std::bit_cast<std::int64_t>(value)) {}

  static Real from_bits(const Size& bits) {
    Real real;
    real.bits = bits;
    return real;
  }
  static Real of(const Size& size) {
    return from_bits(Size::apply(
        [](std::int64_t x, std::int64_t) {
          return std::bit_cast<std::int64_t>(static_cast<double>(x));
        },
        size));
  }

  // NOLINTNEXTLINE(google-explicit-constructor)
  operator double() const { return std::bit_cast<double>(std::int64_t{bits}); }

  Size bits;
};

}  // namespace lowtide::fusion
