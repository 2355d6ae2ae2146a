#include "core/ir/arithmetic.h"

#include <array>
#include <cmath>
#include <functional>

#include "core/error.h"

namespace lowtide {
namespace {

using Int = std::int64_t;

bool integers(Number a, Number b) {
  return std::holds_alternative<Int>(a) && std::holds_alternative<Int>(b);
}

Number to_integer(double value) {
  if (!(std::abs(value) < 0x1p63)) throw GraphError(concat(value, " is not a 64-bit integer"));
  return static_cast<Int>(value);
}

Number add(Number a, Number b) {
  if (integers(a, b)) return checked_add(std::get<Int>(a), std::get<Int>(b));
  return as_double(a) + as_double(b);
}

Number multiply(Number a, Number b) {
  if (integers(a, b)) return checked_multiply(std::get<Int>(a), std::get<Int>(b));
  return as_double(a) * as_double(b);
}

Number negate(Number a) {
  return multiply(a, Int{-1});
}

Number divide(Number a, Number b) {
  if (as_double(b) == 0) throw GraphError("division by zero in a size or scalar");
  return as_double(a) / as_double(b);
}

Number floor_divide(Number a, Number b) {
  const double quotient = as_double(divide(a, b));
  if (!integers(a, b)) return std::floor(quotient);
  const Int x = std::get<Int>(a);
  const Int y = std::get<Int>(b);
  if (y == -1) return negate(a);
  return (x / y) - static_cast<Int>(x % y != 0 && (x < 0) != (y < 0));
}

Number modulo(Number a, Number b) {
  return add(a, negate(multiply(floor_divide(a, b), b)));
}

Number power(Number a, Number b) {
  if (!integers(a, b) || std::get<Int>(b) < 0) return std::pow(as_double(a), as_double(b));
  Int result = 1;
  Int base = std::get<Int>(a);
  for (Int exponent = std::get<Int>(b); exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = checked_multiply(result, base);
    if (exponent > 1) base = checked_multiply(base, base);
  }
  return result;
}

template <typename Compare>
bool holds(Number a, Number b) {
  return integers(a, b) ? Compare{}(std::get<Int>(a), std::get<Int>(b))
                        : Compare{}(as_double(a), as_double(b));
}

template <typename Compare>
Number compare(Number a, Number b) {
  return static_cast<Int>(holds<Compare>(a, b));
}

template <typename Compare>
Number choose(Number a, Number b) {
  return holds<Compare>(b, a) ? b : a;
}

template <double (*Round)(double)>
Number rounded(Number a, Number /*unused*/) {
  return std::holds_alternative<Int>(a) ? a : to_integer(Round(as_double(a)));
}

constexpr std::array kFunctions{
    Function{"add", Arity::kMany, add},
    Function{"mul", Arity::kMany, multiply},
    Function{"div", Arity::kTwo, divide},
    Function{"floordiv", Arity::kTwo, floor_divide},
    Function{"mod", Arity::kTwo, modulo},
    Function{"pow", Arity::kTwo, power},
    Function{"max", Arity::kMany, choose<std::greater<>>},
    Function{"min", Arity::kMany, choose<std::less<>>},
    Function{"abs", Arity::kOne, [](Number a, Number) { return as_double(a) < 0 ? negate(a) : a; }},
    Function{"floor", Arity::kOne, rounded<std::floor>},
    Function{"ceil", Arity::kOne, rounded<std::ceil>},
    Function{"trunc", Arity::kOne, rounded<std::trunc>},
    Function{"round", Arity::kOne, rounded<std::nearbyint>},
    Function{"float", Arity::kOne, [](Number a, Number) { return Number(as_double(a)); }},
    Function{"sqrt", Arity::kOne, [](Number a, Number) { return Number(std::sqrt(as_double(a))); }},
    Function{"eq", Arity::kTwo, compare<std::equal_to<>>},
    Function{"ne", Arity::kTwo, compare<std::not_equal_to<>>},
    Function{"lt", Arity::kTwo, compare<std::less<>>},
    Function{"le", Arity::kTwo, compare<std::less_equal<>>},
    Function{"and", Arity::kMany, [](Number a, Number b) { return as_double(a) == 0 ? a : b; }},
    Function{"or", Arity::kMany, [](Number a, Number b) { return as_double(a) == 0 ? b : a; }},
    Function{"not", Arity::kOne, [](Number a, Number) { return compare<std::equal_to<>>(a, 0); }},
};

}  // namespace

const Function& find_function(std::string_view name) {
  for (const Function& function : kFunctions) {
    if (function.name == name) return function;
  }
  throw GraphError(concat("unknown function '", name, "' in a size or scalar"));
}

std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  Int sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) throw GraphError("a size or scalar overflows 64 bits");
  return sum;
}

std::int64_t checked_multiply(std::int64_t a, std::int64_t b) {
  Int result = 0;
  if (__builtin_mul_overflow(a, b, &result)) throw GraphError("a size or scalar overflows 64 bits");
  return result;
}

}  // namespace lowtide
