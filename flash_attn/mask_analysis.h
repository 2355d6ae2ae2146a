#pragma once

#include <optional>
#include <string_view>

#include "core/ir/graph.h"

// What can be proved of an attention mask from the ops that make it, for every size and input.
namespace lowtide {

// A tensor whose elements depend only on their side of the diagonal of its last two dimensions.
struct Triangle {
  double lower = 0;  // Where the column is at most the row. Truth values are 0 and 1.
  double upper = 0;
};

std::optional<Triangle> as_triangle(const Graph& graph, ValueId value);

// Set for a number without symbols, and for a tensor whose elements are all one such number.
std::optional<double> as_constant(const Graph& graph, const Argument& argument);

// Zero for a dtype that is not one of the four common floating-point ones.
double lowest_finite(std::string_view dtype);

}  // namespace lowtide
