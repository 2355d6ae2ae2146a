#pragma once

#include <cstdint>
#include <string_view>

#include "core/ir/expr.h"

// Python's arithmetic on Numbers, for expressions. Overflow and division by zero throw GraphError.
namespace lowtide {

enum class Arity : std::uint8_t { kOne, kTwo, kMany };  // kMany folds from the left.

struct Function {
  std::string_view name;
  Arity arity;
  Number (*apply)(Number, Number);  // A function of one argument ignores the second.
};

// Throws GraphError for an unknown name.
const Function& find_function(std::string_view name);

std::int64_t checked_add(std::int64_t a, std::int64_t b);
std::int64_t checked_multiply(std::int64_t a, std::int64_t b);

}  // namespace lowtide
