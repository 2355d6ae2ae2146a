#include "core/actions/chunk/chunk_rows.h"

#include <algorithm>
#include <utility>

#include "core/actions/chunk/chunk_ops.h"
#include "core/actions/node_builder.h"

namespace lowtide {
namespace {

RowAxis prefix_with(const Expr& rows, const Value& value) {
  Expr count = 1;
  for (int d = 0; std::cmp_less(d, value.shape.size()); ++d) {
    count = count * value.shape[d];
    if (count == rows) return d;
  }
  return kShared;
}

std::vector<Expr> lead(const Value& value, RowAxis axis) {
  return {value.shape.begin(),
          value.shape.begin() + std::min<std::ptrdiff_t>(axis + 1, std::ssize(value.shape))};
}

bool is_transpose(const Node& view, std::size_t rank) {
  if (view.op != "aten.transpose.int") return rank == 2 && view.op == "aten.t.default";
  return rank == 2 && view.arguments.size() == 3 &&
         named_dims(view.arguments[1], rank) != named_dims(view.arguments[2], rank);
}

bool same_numbers(const std::vector<Argument>& a, const std::vector<Argument>& b) {
  return std::ranges::equal(a, b, [](const Argument& x, const Argument& y) {
    const auto* first = std::get_if<Expr>(&x.data);
    const auto* second = std::get_if<Expr>(&y.data);
    return first != nullptr && second != nullptr ? *first == *second : first == second;
  });
}

bool is_number(const Argument& argument, std::int64_t number) {
  const auto* expr = std::get_if<Expr>(&argument.data);
  return expr != nullptr && *expr == number;
}

// Start, end and step are the node's last three arguments.
bool is_whole_range(const Node& slice) {
  const auto range = std::span(slice.arguments).last(3);
  return is_number(range[0], 0) && is_number(range[1], INT64_MAX) && is_number(range[2], 1);
}

}  // namespace

RowAxis RowRules::leading_axis(const Value& value) const {
  const RowAxis axis = prefix_with(rows_, value);
  return axis == kShared && crop_ ? prefix_with(rows(), value) : axis;
}

bool RowRules::is_cropped(const Value& value) const {
  return crop_ && prefix_with(rows_, value) == kShared;
}

bool RowRules::accept_crop(const Node& slice, int dim, const Value& all, const Value& kept) {
  const RowAxis axis = prefix_with(rows_, all);
  if (axis < 0) return false;
  Crop crop{
      lead(all, axis), lead(kept, axis), dim, {slice.arguments.end() - 3, slice.arguments.end()}};
  if (crop_) {
    return crop.all == crop_->all && crop.kept == crop_->kept &&
           same_numbers(crop.range, crop_->range);
  }
  // Otherwise a shape would not tell all rows from the rest.
  const auto before = all.shape[dim].as_integer();
  const auto after = kept.shape[dim].as_integer();
  if (after && (*after < 2 || (before && *before % *after == 0))) return false;
  if (crop.all == crop.kept) return false;
  crop_ = std::move(crop);
  return true;
}

RowAxis RowRules::axis_of(ValueId id) {
  const Value& value = graph_->values[id];
  if (value.root == id) return is_contiguous(value) ? leading_axis(value) : kShared;
  const Node& view = graph_->nodes[value.producer];
  const std::vector<ValueId> read = operands(view);
  const Value& viewed = graph_->values[read.front()];
  const RowAxis axis = read.size() == 1 ? axis_of(read.front()) : kShared;
  if (axis == kShared) return kShared;
  if (is_transpose(view, viewed.shape.size())) {
    return axis == kColumns ? 0 : axis == 0 ? kColumns : kShared;
  }
  if (axis == kColumns) return kShared;
  if (is_reshape(view))
    return is_cropped(value) == is_cropped(viewed) ? leading_axis(value) : kShared;
  if (view.op == "aten.expand.default") {
    const bool keeps = value.shape.size() == viewed.shape.size();
    return keeps && lead(value, axis) == lead(viewed, axis) ? axis : kShared;
  }
  const int position = dims_argument(view);
  if (position == kNone) return kShared;
  const int dim = named_dims(view.arguments[position], viewed.shape.size()).front();
  if (dim > axis) return axis;
  if (view.op != "aten.slice.Tensor" || view.arguments.size() != 5 || dim < 0) return kShared;
  return is_whole_range(view) || value.shape == viewed.shape ||
                 accept_crop(view, dim, viewed, value)
             ? axis
             : kShared;
}

std::optional<RowUse> RowRules::use(NodeId n, const std::vector<bool>& inside) {
  const Node& node = graph_->nodes[n];
  const std::vector<ValueId> read = operands(node);
  if (node.random || node.effect || defined_values(node).empty()) return {};
  std::vector<RowAxis> held;
  held.reserve(read.size());
  for (const ValueId v : read) held.push_back(inside[graph_->root(v)] ? axis_of(v) : kSummed);
  std::optional<RowUse> use = find_use(node, inside);
  if (!use || use->operands.size() != read.size()) return {};
  for (std::size_t i = 0; i < read.size(); ++i) {
    if (held[i] != kSummed && (held[i] == kShared || held[i] != use->operands[i])) return {};
  }
  for (const ValueId v : defined_values(node)) {
    if (!is_contiguous(graph_->values[v])) return {};
    if (node.op == kNllLoss) break;
    if (use->result >= 0 && leading_axis(graph_->values[v]) == kShared) return {};
  }
  return use;
}

std::optional<RowUse> RowRules::find_use(const Node& node, const std::vector<bool>& inside) {
  const std::vector<ValueId> read = operands(node);
  const Value& result =
      graph_->values[node.writes.empty() ? defined_values(node).front() : node.writes[0].target];
  const bool cropped = is_cropped(result);
  if (is_matrix_product(node)) return matrix_product(node, inside);
  if (is_product_by_groups(*graph_, node)) {
    if (crop_ || leading_axis(result) != 0) return {};
    return RowUse{{0, kShared, kShared}, 0};
  }
  if (is_elementwise(node)) return elementwise(node, result);
  if (const int position = dims_argument(node); position != kNone)
    return along_dims(node, position);
  if ((node.op == "aten.sum.default" || node.op == kMean) && read.size() == 1) {
    const Value& terms = graph_->values[read[0]];
    if (leading_axis(terms) == kShared) return {};
    return RowUse{{leading_axis(terms)}, kSummed, is_cropped(terms), is_cropped(terms)};
  }
  if (size_argument(node) != kNone && leading_axis(result) != kShared) {  // Zeros.
    RowUse use{
        .result = leading_axis(result), .cropped_operands = cropped, .cropped_result = cropped};
    for (const ValueId v : read) {
      const Value& model = graph_->values[v];
      use.operands.push_back(is_cropped(model) == cropped ? leading_axis(model) : kShared);
    }
    return use;
  }
  const bool backward = node.op == kNllLossBackward;
  if (node.op != kNllLoss && !backward) return {};
  // ([gradient,] log-probabilities, labels, class weights, reduction, ignored label[, total
  // weight])
  const std::size_t first = backward ? 1 : 0;
  if (node.arguments.size() != (backward ? 7U : 5U) || read.size() < first + 2) return {};
  const Value& scores = graph_->values[read[first]];
  if (scores.shape.size() != 2 || leading_axis(scores) != 0 ||
      graph_->values[read[first + 1]].dtype != "int64") {
    return {};
  }
  const bool per_row = is_number(node.arguments[first + 3], 0);
  RowUse use{std::vector(read.size(), kShared), backward || per_row ? 0 : kSummed,
             is_cropped(scores), is_cropped(scores)};
  use.operands[first] = use.operands[first + 1] = 0;
  if (backward && per_row) use.operands[0] = 0;
  return use;
}

std::optional<RowUse> RowRules::elementwise(const Node& node, const Value& result) const {
  const RowAxis axis = leading_axis(result);
  if (axis == kShared) return {};
  RowUse use{{}, axis, is_cropped(result), is_cropped(result)};
  for (const ValueId id : operands(node)) {
    const std::vector<Expr>& shape = graph_->values[id].shape;
    const auto missing = static_cast<int>(result.shape.size()) - static_cast<int>(shape.size());
    if (missing < 0) return {};
    int spanned = 0;
    int broadcast = 0;
    for (int d = 0; d <= axis; ++d) {
      if (result.shape[d] == 1) continue;
      ++(d < missing || shape[d - missing] == 1 ? broadcast : spanned);
    }
    if (spanned > 0 && broadcast > 0) return {};
    use.operands.push_back(spanned > 0 ? axis - missing : kShared);
  }
  return use;
}

std::optional<RowUse> RowRules::along_dims(const Node& node, int position) const {
  const std::vector<ValueId> read = operands(node);
  if (read.empty()) return {};
  const Value& first = graph_->values[read.front()];
  const Value& whole = size_argument(node) == kNone ? first : graph_->values[node.results.front()];
  const RowAxis axis = leading_axis(whole);
  if (axis == kShared) return {};
  const std::vector<int> dims = named_dims(node.arguments[position], whole.shape.size());
  RowUse use{std::vector(read.size(), axis), axis, is_cropped(first), is_cropped(whole)};
  const auto has_the_rows = [&](ValueId v) {
    return lead(graph_->values[v], axis) == lead(whole, axis);
  };
  if (std::ranges::min(dims) > axis) {
    return std::ranges::all_of(read, has_the_rows) ? std::optional(use) : std::nullopt;
  }
  if (node.op == "aten.slice_backward.default" && node.arguments.size() == 6) {
    const bool undoes_crop =
        crop_ && lead(whole, axis) == crop_->all && lead(first, axis) == crop_->kept &&
        same_numbers({node.arguments.end() - 3, node.arguments.end()}, crop_->range);
    return undoes_crop || has_the_rows(read.front()) ? std::optional(use) : std::nullopt;
  }
  if (node.op != "aten.sum.dim_IntList") return {};
  for (int d = 0; d <= axis; ++d) {
    if (whole.shape[d] != 1 && std::ranges::count(dims, d) == 0) return {};
  }
  use.result = kSummed;
  return use;
}

std::optional<RowUse> RowRules::matrix_product(const Node& node, const std::vector<bool>& inside) {
  const std::vector<ValueId> read = operands(node);
  if (read.size() < 2 || node.results.size() != 1) return {};
  const ValueId left = read[read.size() - 2];
  const ValueId right = read.back();
  if (inside[graph_->root(right)] || (inside[graph_->root(left)] && axis_of(left) == kColumns)) {
    const Value& terms = graph_->values[right];
    const NodeId maker = graph_->values[left].producer;
    const bool transposed = maker != kNone && is_transpose(graph_->nodes[maker], 2);
    if (read.size() != 2 || !transposed || leading_axis(terms) != 0) return {};
    return RowUse{{kColumns, 0}, kSummed, is_cropped(terms), is_cropped(terms)};
  }
  const Value& result = graph_->values[node.results.front()];
  if (result.shape.size() != 2 || leading_axis(result) != 0) return {};
  RowUse use{{0, kShared}, 0, is_cropped(result), is_cropped(result)};
  if (read.size() == 3) {
    const std::vector<Expr>& bias = graph_->values[read.front()].shape;
    use.operands.insert(use.operands.begin(), bias.size() == 2 && bias[0] != 1 ? 0 : kShared);
  }
  return use;
}

}  // namespace lowtide
