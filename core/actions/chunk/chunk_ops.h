#pragma once

#include <string_view>
#include <vector>

#include "core/ir/graph.h"

// What chunking knows about ops.
namespace lowtide {

inline constexpr std::string_view kMean = "aten.mean.default";
inline constexpr std::string_view kNllLoss = "aten.nll_loss_forward.default";
inline constexpr std::string_view kNllLossBackward = "aten.nll_loss_backward.default";

bool is_matrix_product(const Node& node);
// (left, right, the end of each group), as in a mixture of experts.
inline constexpr std::string_view kGroupedProductOp = "aten._grouped_mm.default";
// In the body of a loop: (the numbers of its rows, ends) -> the ends among those rows.
inline constexpr std::string_view kEndsInChunkOp = "aten.searchsorted.Tensor";
// A grouped product that multiplies each group of a matrix's rows by a weight of its own.
bool is_product_by_groups(const Graph& graph, const Node& node);

// Of either kind of product. The weight's last two sizes are the widths before and after it.
struct Factors {
  ValueId rows = kNone, weight = kNone;
};
Factors factors_of(const Node& product);
// Each element of its result depends on the same element of its broadcast operands.
bool is_elementwise(const Node& node);
// For an op that works along some dimensions and leaves the others apart: the position of the
// argument that names the former. Else kNone.
int dims_argument(const Node& node);
// The dimensions that such an argument names. None and an empty list stand for all of them, and one
// that is not a constant gives kNone.
std::vector<int> named_dims(const Argument& argument, std::size_t rank);
// The view only regroups dimensions.
bool is_reshape(const Node& node);
// The position of the argument that gives the sizes of the node's result, or kNone.
int size_argument(const Node& node);
// The node's results are linear in those operands that `gradient` marks, by value. That holds for
// backward nodes, unless they come from a hook or a Function of the user's.
bool is_linear(const Node& node, const std::vector<bool>& gradient);

}  // namespace lowtide
