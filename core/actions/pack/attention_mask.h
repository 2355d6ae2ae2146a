#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/ir/graph.h"

// What hides keys from queries, as far as it can be computed before the step.
namespace lowtide::packing {

// A score that is lowered by this much, or set to it, has a weight of zero beside an ordinary one.
inline constexpr double kHidingLevel = -65504;

// A tensor of [batch, heads, queries, keys], or without the heads, that may be broadcast.
struct Mask {
  enum class Kind : std::uint8_t { kAdded, kTrueIsVisible, kTrueIsHidden };
  ValueId value = kNone;
  Kind kind = Kind::kAdded;
  double fill = 0;  // What a hidden score gets, unless the mask is added.
  // A query whose scores are all minus infinity gives zeros, and not NaN.
  bool is_safe = false;
  bool has_row_queries = false;  // Otherwise every query matters.
  bool operator==(const Mask&) const = default;
};

// Positions among the arguments of a fused attention kernel that takes a mask.
struct KernelArguments {
  std::size_t mask, dropout, causal;
};
std::optional<KernelArguments> masked_kernel(const Node& node);

// A number without symbols, or a tensor that is made from one.
std::optional<double> constant_of(const Graph& graph, const Argument& argument);

// By value: it follows from the call's data alone, with no weight, gradient, effect or random draw.
std::vector<bool> known_ahead(const Graph& graph);

// Whether an elementwise node could hide keys: by a fill, or by a term that the call's data
// decides. A mask tells which queries see no key only if nothing else does so. `except` is not
// looked into.
bool may_hide_keys(const Graph& graph, const Node& node, ValueId except,
                   const std::vector<bool>& known);

// For a tensor that is added to scores. It may hold a trained bias beside the mask.
std::optional<Mask> added_mask(const Graph& graph, ValueId bias, const std::vector<bool>& known);
// For an elementwise node with `scores` among its operands.
std::optional<Mask> applied_mask(const Graph& graph, const Node& node, ValueId scores,
                                 const std::vector<bool>& known);

}  // namespace lowtide::packing
