#include "core/actions/pack/row_layout.h"

#include <algorithm>
#include <utility>

#include "core/actions/chunk/chunk_ops.h"

namespace lowtide::packing {
namespace {

int rank_of(const Value& value) {
  return static_cast<int>(value.shape.size());
}

Expr size_before(const Value& value, int dim) {
  return product(std::span(value.shape).first(dim));
}

std::optional<int> find_dim(const Value& value, const Expr& before, const Expr& size) {
  for (int d = 0; d < rank_of(value); ++d) {
    if (value.shape[d] == size && size_before(value, d) == before) return d;
  }
  return {};
}

std::optional<Layout> reshaped(const Value& from, const Value& to, Layout source,
                               const Rows& rows) {
  const Expr before_batch = size_before(from, source.batch);
  const Expr after_batch = before_batch * rows.batch;
  const Expr before_length = source.is_flat() ? after_batch : size_before(from, source.length);
  const std::optional<int> batch = find_dim(to, before_batch, rows.batch);
  const std::optional<int> length = find_dim(to, before_length, rows.length);
  if (batch && length) return Layout{*batch, *length};
  const std::optional<int> both = find_dim(to, before_batch, rows.count());
  if (both && before_length == after_batch) return Layout{*both, *both};
  return {};
}

template <typename Move>
Layout moved(Layout layout, const Move& move) {
  return {move(layout.batch), move(layout.length)};
}

bool spares_rows(const std::vector<int>& dims, Layout layout) {
  return std::ranges::none_of(
      dims, [&](int d) { return d < 0 || d == layout.batch || d == layout.length; });
}

Layout without_dims(Layout layout, const std::vector<int>& dims) {
  return moved(layout, [&](int at) {
    return at - static_cast<int>(std::ranges::count_if(dims, [&](int d) { return d < at; }));
  });
}

bool is_false(const Node& node, std::size_t position) {
  if (position >= node.arguments.size()) return false;
  const auto* flag = std::get_if<bool>(&node.arguments[position].data);
  return flag != nullptr && !*flag;
}

// The rules, for a node and the one operand whose layout is known.
struct Rules {
  const Graph& graph;
  const Node& node;
  const Rows& rows;
  std::size_t position;
  Layout layout;
  bool may_sum;
  std::vector<ValueId> read = operands(node);
  const Value& known = graph.values[read[position]];
  const Value& result =
      graph.values[node.writes.empty() ? defined_values(node).front() : node.writes[0].target];

  [[nodiscard]] Layouts each_result(std::optional<Layout> same) const {
    Layouts all(defined_values(node).size(), same);
    return all;
  }

  [[nodiscard]] std::optional<RowWise> elementwise() const {
    const Layout whole = moved(layout, [&](int d) { return d + rank_of(result) - rank_of(known); });
    RowWise rule{{}, each_result(whole)};
    for (const ValueId id : read) {
      const Value& operand = graph.values[id];
      const Layout own =
          moved(whole, [&](int d) { return d - rank_of(result) + rank_of(operand); });
      const auto spans = [&](int d) { return d >= 0 && operand.shape[d] != 1; };
      if (spans(own.batch) && own.length < 0) return {};
      rule.operands.push_back(spans(own.batch) || spans(own.length) ? std::optional(own)
                                                                    : std::nullopt);
    }
    return rule;
  }

  [[nodiscard]] std::optional<RowWise> along_dims(const Argument& named) const {
    const std::vector<int> dims = named_dims(named, std::max(rank_of(known), rank_of(result)));
    RowWise rule;
    for (const ValueId id : read) {
      const Value& operand = graph.values[id];
      const bool is_empty = operand.shape == std::vector<Expr>{0};  // Which `cat` passes over.
      if (!is_empty && (rank_of(operand) != rank_of(known) || !has_rows(operand, layout, rows)))
        return {};
      rule.operands.push_back(is_empty ? std::nullopt : std::optional(layout));
    }
    if (is_copy_by_cat(graph, node)) {
      rule.results = each_result(layout);
    } else if (rank_of(result) > rank_of(known)) {
      rule.results = each_result(moved(layout, [&](int d) { return d + int{d >= dims[0]}; }));
    } else if (spares_rows(dims, layout)) {
      rule.results =
          each_result(rank_of(result) == rank_of(known) ? layout : without_dims(layout, dims));
    } else if (may_sum && node.op == "aten.sum.dim_IntList" &&
               std::ranges::count(dims, layout.batch) > 0 &&
               std::ranges::count(dims, layout.length) > 0) {
      rule.results = each_result({});
    } else {
      return {};
    }
    return rule;
  }

  [[nodiscard]] std::optional<RowWise> norm(std::size_t shape_argument) const {
    if (shape_argument >= node.arguments.size()) return {};
    const auto* shape = std::get_if<Argument::List>(&node.arguments[shape_argument].data);
    if (shape == nullptr ||
        std::max(layout.batch, layout.length) >= rank_of(known) - std::ssize(*shape)) {
      return {};
    }
    const auto layout_of = [&](ValueId id) {
      return rank_of(graph.values[id]) == rank_of(known) ? std::optional(layout) : std::nullopt;
    };
    RowWise rule;
    for (const ValueId id : read) rule.operands.push_back(layout_of(id));
    for (const ValueId id : defined_values(node)) rule.results.push_back(layout_of(id));
    return rule;
  }

  [[nodiscard]] std::optional<RowWise> matrix_product() const {
    if (read.size() < 2 || !layout.is_flat()) return {};
    const bool is_left = position == read.size() - 2;
    const bool is_right = position == read.size() - 1;
    if (is_left && layout == kFlatRows) {
      RowWise rule{{kFlatRows, std::nullopt}, {kFlatRows}};
      if (read.size() == 2) return rule;
      const Value& bias = graph.values[read[0]];
      const bool spans = rank_of(bias) == 2 && bias.shape[0] != 1;
      rule.operands.insert(rule.operands.begin(), spans ? std::optional(kFlatRows) : std::nullopt);
      return rule;
    }
    if (read.size() != 2) return {};
    if (is_right && layout == kFlatColumns)
      return RowWise{{std::nullopt, kFlatColumns}, {kFlatColumns}};
    if (!may_sum) return {};
    return RowWise{{kFlatColumns, kFlatRows}, {std::nullopt}};
  }

  [[nodiscard]] std::optional<RowWise> find() const {
    if (is_matrix_product(node)) return matrix_product();
    if (is_elementwise(node)) return elementwise();
    if (const int at = dims_argument(node); at != kNone) return along_dims(node.arguments[at]);
    if (node.op == "aten.stack.default") return along_dims(node.arguments.back());
    if (node.op == "aten.native_layer_norm.default" || node.op == "aten._fused_rms_norm.default")
      return norm(1);
    if (node.op == "aten.native_layer_norm_backward.default" ||
        node.op == "aten._fused_rms_norm_backward.default") {
      return norm(2);
    }
    // With `scale_grad_by_freq`, the tokens of every row count.
    if (node.op == "aten.embedding.default" && position == 1 && is_false(node, 3))
      return RowWise{{std::nullopt, layout}, {layout}};
    if (node.op == "aten.embedding_dense_backward.default" && may_sum && position == 0 &&
        read.size() == 2 && is_false(node, 4) && has_rows(graph.values[read[1]], layout, rows)) {
      return RowWise{{layout, layout}, {std::nullopt}};
    }
    return {};
  }
};

}  // namespace

bool has_rows(const Value& value, Layout layout, const Rows& rows) {
  if (std::min(layout.batch, layout.length) < 0 ||
      std::max(layout.batch, layout.length) >= rank_of(value)) {
    return false;
  }
  if (layout.is_flat()) return value.shape[layout.batch] == rows.count();
  return value.shape[layout.batch] == rows.batch && value.shape[layout.length] == rows.length;
}

bool is_copy_by_cat(const Graph& graph, const Node& node) {
  return node.op == "aten.cat.default" && std::ranges::count_if(operands(node), [&](ValueId part) {
                                            return graph.values[part].shape != std::vector<Expr>{0};
                                          }) == 1;
}

std::optional<int> regrouped_length(const Value& from, const Value& to, int length) {
  const std::optional<int> found = find_dim(to, size_before(from, length), from.shape[length]);
  return found > 0 ? found : std::nullopt;
}

std::optional<Layout> viewed_layout(const Graph& graph, const Node& view, Layout source,
                                    const Rows& rows) {
  const Value& from = graph.values[operands(view).front()];
  const Value& to = graph.values[defined_values(view).front()];
  const auto dim = [&](std::size_t at) {
    return named_dims(view.arguments[at], from.shape.size());
  };
  if (is_reshape(view)) return reshaped(from, to, source, rows);
  if (view.op == "aten.t.default")
    return moved(source, [&](int d) { return rank_of(from) - 1 - d; });
  if (view.op == "aten.transpose.int" && view.arguments.size() == 3) {
    const int first = dim(1).front();
    const int second = dim(2).front();
    return moved(source, [&](int d) { return d == first ? second : d == second ? first : d; });
  }
  if (view.op == "aten.permute.default" && view.arguments.size() == 2) {
    const std::vector<int> order = dim(1);
    return moved(source, [&](int d) {
      return static_cast<int>(std::ranges::find(order, d) - order.begin());
    });
  }
  if (view.op == "aten.expand.default")
    return moved(source, [&](int d) { return d + rank_of(to) - rank_of(from); });
  if (view.op == "aten.slice.Tensor" && to.shape == from.shape) return source;
  const int at = dims_argument(view);
  if (at == kNone || !spares_rows(dim(at), source)) return {};
  return rank_of(to) == rank_of(from) ? source : without_dims(source, dim(at));
}

std::optional<RowWise> row_wise(const Graph& graph, const Node& node, std::size_t position,
                                Layout layout, const Rows& rows, bool may_sum) {
  if (node.random || node.effect || node.writes.size() > 1 || defined_values(node).empty())
    return {};
  std::optional<RowWise> rule = Rules{graph, node, rows, position, layout, may_sum}.find();
  return rule && rule->operands[position] == layout ? rule : std::nullopt;
}

std::optional<Value> packed_type(const Graph& graph, ValueId id, Layout layout, const Rows& rows,
                                 const Expr& count, const Bindings& sizes) {
  Value value = graph.values[id];
  if (value.kind != ValueKind::kTensor || !has_rows(value, layout, rows)) return {};
  const bool is_root = value.root == id;
  if (is_root && value.bytes.evaluate_integer(sizes) !=
                     product(value.shape).evaluate_integer(sizes) * element_bytes(value.dtype)) {
    return {};
  }
  const std::int64_t batch = rows.batch.evaluate_integer(sizes);
  const std::int64_t length = rows.length.evaluate_integer(sizes);
  const std::int64_t row_step = value.strides[layout.length].evaluate_integer(sizes);
  const std::int64_t sequence_step =
      layout.is_flat() ? row_step * length : value.strides[layout.batch].evaluate_integer(sizes);
  if (row_step <= 0 || sequence_step <= 0) return {};
  for (int d = 0; d < rank_of(value); ++d) {
    if (d == layout.length) {
      value.shape[d] = count;
    } else if (d == layout.batch) {
      value.shape[d] = 1;
    } else if (!value.shape[d].as_integer()) {
      return {};
    }
    // The storage is dense, so a stride is a multiple of the sizes that lie within it.
    std::int64_t stride = value.strides[d].evaluate_integer(sizes);
    const bool spans_length = stride >= row_step * length;
    if (stride >= sequence_step * batch) stride /= batch;
    value.strides[d] = spans_length ? count * (stride / length) : Expr(stride);
  }
  value.bytes = is_root ? product(value.shape) * element_bytes(value.dtype) : Expr(0);
  return value;
}

}  // namespace lowtide::packing
