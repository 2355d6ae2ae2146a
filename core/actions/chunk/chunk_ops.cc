#include "core/actions/chunk/chunk_ops.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

// "add" for "aten.add_.Tensor". Empty for an op that is not PyTorch's own.
std::string_view bare_name(const Node& node) {
  constexpr std::string_view kPrefix = "aten.";
  if (!node.op.starts_with(kPrefix)) return {};
  std::string_view name = without_overload(node.op).substr(kPrefix.size());
  if (!node.writes.empty() && name.ends_with('_')) name.remove_suffix(1);
  return name;
}

}  // namespace

bool is_matrix_product(const Node& node) {
  return node.op == "aten.mm.default" || node.op == "aten.mm.dtype" ||
         node.op == "aten.addmm.default";
}

bool is_product_by_groups(const Graph& graph, const Node& node) {
  if (node.op != kGroupedProductOp || node.arguments.size() < 3 ||
      !std::holds_alternative<ValueRef>(node.arguments[2].data)) {
    return false;
  }
  const std::vector<ValueId> read = operands(node);
  return read.size() == 3 && graph.values[read[0]].shape.size() == 2 &&
         graph.values[read[1]].shape.size() == 3;
}

Factors factors_of(const Node& product) {
  const std::vector<ValueId> read = operands(product);
  const std::size_t first = product.op == kGroupedProductOp ? 0 : read.size() - 2;
  return {read.at(first), read.at(first + 1)};
}

bool is_elementwise(const Node& node) {
  // clang-format off
  static const std::unordered_set<std::string_view> names{
      "add", "sub", "rsub", "mul", "div", "neg", "abs", "sgn", "sign", "reciprocal", "pow", "sqrt",
      "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "sin", "cos", "tanh",
      "sigmoid", "relu", "silu", "gelu", "mish", "elu", "leaky_relu", "softplus", "hardtanh",
      "hardswish", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "addcmul", "addcdiv",
      "lerp", "xlogy", "where", "masked_fill", "nan_to_num", "isnan", "isinf", "eq", "ne", "lt",
      "le", "gt", "ge", "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or",
      "bitwise_not", "clone", "_to_copy", "zeros_like", "ones_like", "full_like", "tanh_backward",
      "sigmoid_backward", "silu_backward", "gelu_backward", "mish_backward", "elu_backward",
      "threshold_backward", "leaky_relu_backward", "softplus_backward", "hardtanh_backward",
      "hardswish_backward", "native_dropout_backward", "isneginf"};
  // clang-format on
  return names.contains(bare_name(node)) || node.op == ops::kTangent || node.op == ops::kShare;
}

int dims_argument(const Node& node) {
  // clang-format off
  static const std::unordered_map<std::string_view, int> positions{
      {"aten._softmax.default", 1}, {"aten._softmax_backward_data.default", 2},
      {"aten._safe_softmax.default", 1}, {"aten.all.dim", 1}, {"aten.any.dim", 1},
      {"aten._log_softmax.default", 1}, {"aten._log_softmax_backward_data.default", 2},
      {"aten.logsumexp.default", 1}, {"aten.sum.dim_IntList", 1}, {"aten.mean.dim", 1},
      {"aten.amax.default", 1}, {"aten.amin.default", 1}, {"aten.argmax.default", 1},
      {"aten.argmin.default", 1}, {"aten.max.dim", 1}, {"aten.min.dim", 1},
      {"aten.topk.default", 2}, {"aten.cumsum.default", 1}, {"aten.linalg_vector_norm.default", 2},
      {"aten.gather.default", 1}, {"aten.scatter_add.default", 1}, {"aten.scatter_add_.default", 1},
      {"aten.scatter.src", 1}, {"aten.scatter_.src", 1}, {"aten.scatter.value", 1},
      {"aten.scatter_.value", 1}, {"aten.cat.default", 1}, {"aten.slice_backward.default", 2},
      {"aten.select_backward.default", 2},
      // Views.
      {"aten.slice.Tensor", 1}, {"aten.select.int", 1}, {"aten.unbind.int", 1},
      {"aten.split.Tensor", 2}, {"aten.split_with_sizes.default", 2}};
  // clang-format on
  const auto found = positions.find(node.op);
  const bool is_listed = found != positions.end() && found->second < std::ssize(node.arguments);
  return is_listed ? found->second : kNone;
}

std::vector<int> named_dims(const Argument& argument, std::size_t rank) {
  std::vector<int> dims;
  const std::span<const Argument> alone(&argument, 1);
  for_each_leaf(alone, [&](const Argument& leaf) {
    const auto* expr = std::get_if<Expr>(&leaf.data);
    if (expr == nullptr) return;
    const auto dim = expr->as_integer();
    dims.push_back(dim ? static_cast<int>(*dim < 0 ? *dim + std::int64_t(rank) : *dim) : kNone);
  });
  if (dims.empty()) {
    dims.resize(rank);
    std::iota(dims.begin(), dims.end(), 0);
  }
  return dims;
}

bool is_reshape(const Node& node) {
  static constexpr auto kOps = std::to_array<std::string_view>(
      {"aten.view.default", "aten._unsafe_view.default", "aten.unsqueeze.default",
       "aten.squeeze.dim", "aten.squeeze.dims", "aten.squeeze.default", "aten.alias.default",
       "aten.detach.default"});
  return std::ranges::count(kOps, node.op) > 0;
}

int size_argument(const Node& node) {
  static constexpr auto kSecond = std::to_array<std::string_view>(
      {"aten.expand.default", "aten.new_zeros.default", "aten.slice_backward.default",
       "aten.select_backward.default"});
  if (node.op == "aten.zeros.default" && !node.arguments.empty()) return 0;
  return std::ranges::count(kSecond, node.op) > 0 && node.arguments.size() > 1 ? 1 : kNone;
}

bool is_linear(const Node& node, const std::vector<bool>& gradient) {
  const std::vector<ValueId> read = operands(node);
  const auto count = std::ranges::count_if(read, [&](ValueId v) { return gradient[v]; });
  const std::string_view name = bare_name(node);
  if (count == 0 || hands_over(node) || name == "cat" || name == "where") return true;
  if (name == "add" || name == "sub") return count == 2;
  if (name == "mul" || name == "mm" || name == "_grouped_mm") return count == 1;
  if (name == "addmm") return count == 2 && gradient[read[0]];
  if (name == "scatter_add" || name == "scatter") return read.size() == 3 && !gradient[read[1]];
  if (count > 1 || !gradient[read[0]]) return false;
  if (name == "masked_fill") {
    const auto* fill = std::get_if<Expr>(&node.arguments.back().data);
    return fill != nullptr && (*fill == 0 || *fill == Expr::real(0));
  }
  if (name == "div") return node.arguments.size() == 2;
  static constexpr auto kLinear = std::to_array<std::string_view>(
      {"neg", "sum", "mean", "cumsum", "gather", "clone", "_to_copy", "new_zeros", "zeros_like"});
  return name.find("_backward") != std::string_view::npos || std::ranges::count(kLinear, name) > 0;
}

}  // namespace lowtide
