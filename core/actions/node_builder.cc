#include "core/actions/node_builder.h"

#include "core/error.h"

namespace lowtide {

Argument arg::numbers(const std::vector<Expr>& numbers) {
  Argument::List list;
  for (const Expr& item : numbers) list.push_back(number(item));
  return {std::move(list)};
}

void NodeBuilder::move_to(NodeId anchor) {
  const Value& result = graph_.values[defined_values(graph_.nodes[anchor]).front()];
  anchor_ = anchor;
  device_ = result.device;
  stem_ = result.name;
  count_ = 0;
}

ValueId NodeBuilder::declare(std::string dtype, std::vector<Expr> shape) {
  return editor_.add_tensor(concat(stem_, '_', ++count_), std::move(dtype), device_,
                            std::move(shape));
}

ValueId NodeBuilder::declare_interleaved(std::string dtype, const std::vector<Expr>& shape) {
  std::vector<Expr> stored = shape;
  std::swap(stored[1], stored[2]);
  const ValueId id = declare(std::move(dtype), std::move(stored));
  Value& value = graph_.values[id];
  value.shape = shape;
  std::swap(value.strides[1], value.strides[2]);
  return id;
}

void NodeBuilder::add(std::string op, std::vector<Argument> arguments,
                      std::vector<ValueId> results) {
  editor_.add_node({std::move(op), std::move(arguments), std::move(results)}, anchor_);
}

ValueId NodeBuilder::compute(std::string op, std::vector<Argument> arguments, std::string dtype,
                             std::vector<Expr> shape) {
  const ValueId result = declare(std::move(dtype), std::move(shape));
  add(std::move(op), std::move(arguments), {result});
  return result;
}

ValueId NodeBuilder::copy(ValueId source) {
  return compute("aten.clone.default", {arg::value(source), arg::word("contiguous_format")},
                 type(source).dtype, type(source).shape);
}

ValueId NodeBuilder::masked_fill(ValueId source, ValueId mask, double fill) {
  return compute("aten.masked_fill.Scalar",
                 {arg::value(source), arg::value(mask), arg::number(Expr::real(fill))},
                 type(source).dtype, type(source).shape);
}

ValueId NodeBuilder::logical_not(ValueId source) {
  return compute("aten.logical_not.default", {arg::value(source)}, "bool", type(source).shape);
}

ValueId NodeBuilder::pad(ValueId source, const std::vector<Expr>& amounts) {
  for (int d = 0; std::cmp_less(d, amounts.size()); ++d) {
    if (amounts[d] == 0) continue;
    std::vector<Expr> shape = type(source).shape;
    const Expr size = std::exchange(shape[d], shape[d] + amounts[d]);
    // Not constant_pad_nd, which neither chunking nor fusion knows.
    source = compute("aten.slice_backward.default",
                     {arg::value(source), arg::numbers(shape), arg::number(d), arg::number(0),
                      arg::number(size), arg::number(1)},
                     type(source).dtype, shape);
  }
  return source;
}

ValueId NodeBuilder::view(std::string op, std::vector<Argument> arguments, Value type) {
  type.name = concat(stem_, '_', ++count_);
  type.bytes = 0;
  const ValueId result = editor_.add_value(std::move(type));
  add(std::move(op), std::move(arguments), {result});
  return result;
}

ValueId NodeBuilder::transpose(ValueId source, int first, int second) {
  Value result = type(source);
  std::swap(result.shape[first], result.shape[second]);
  std::swap(result.strides[first], result.strides[second]);
  return view("aten.transpose.int", {arg::value(source), arg::number(first), arg::number(second)},
              std::move(result));
}

ValueId NodeBuilder::unsqueeze(ValueId source, int dimension) {
  Value result = type(source);
  const Expr stride = result.shape[dimension] * result.strides[dimension];
  result.shape.insert(result.shape.begin() + dimension, 1);
  result.strides.insert(result.strides.begin() + dimension, stride);
  return view("aten.unsqueeze.default", {arg::value(source), arg::number(dimension)},
              std::move(result));
}

ValueId NodeBuilder::expand(ValueId source, const std::vector<Expr>& shape) {
  Value result = type(source);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (result.shape[d] != shape[d]) result.strides[d] = 0;
  }
  result.shape = shape;
  return view("aten.expand.default", {arg::value(source), arg::numbers(shape), arg::flag(false)},
              std::move(result));
}

ValueId NodeBuilder::narrow(ValueId source, int dimension, const Expr& size) {
  Value result = type(source);
  if (std::exchange(result.shape[dimension], size) == size) return source;
  return view("aten.slice.Tensor",
              {arg::value(source), arg::number(dimension), arg::number(0), arg::number(size),
               arg::number(1)},
              std::move(result));
}

ValueId NodeBuilder::reshape(ValueId contiguous, const std::vector<Expr>& shape) {
  Value result = type(contiguous);
  result.shape = shape;
  result.strides = contiguous_strides(shape);
  return view("aten.view.default", {arg::value(contiguous), arg::numbers(shape)},
              std::move(result));
}

ValueId NodeBuilder::split_first(ValueId source, const Expr& outer, const Expr& inner) {
  Value result = type(source);
  result.shape.front() = inner;
  result.shape.insert(result.shape.begin(), outer);
  result.strides.insert(result.strides.begin(), inner * result.strides.front());
  std::vector<Argument> arguments{arg::value(source), arg::numbers(result.shape)};
  return view("aten.view.default", std::move(arguments), std::move(result));
}

void NodeBuilder::replace_by_view(NodeId node, ValueId storage) {
  const ValueId result = graph_.nodes[node].results.front();
  editor_.erase(node);
  add("aten.view.default", {arg::value(storage), arg::numbers(type(result).shape)}, {result});
  new_roots_.emplace(result, storage);
}

void NodeBuilder::replace(NodeId node, std::string op, std::vector<Argument> arguments) {
  editor_.erase(node);
  add(std::move(op), std::move(arguments), graph_.nodes[node].results);
}

void NodeBuilder::replace_by_copy(NodeId node, ValueId source) {
  replace(node, "aten.clone.default", {arg::value(source), arg::word("contiguous_format")});
}

void NodeBuilder::finish() {
  for (Value& value : graph_.values) {
    const auto moved = new_roots_.find(value.root);
    if (moved == new_roots_.end()) continue;
    value.root = moved->second;
    value.bytes = 0;
  }
  editor_.finish();
}

bool is_contiguous(const Value& value) {
  Expr stride = 1;
  Expr nonzero = 1;  // PyTorch's form, where a size might be zero.
  for (std::size_t d = value.shape.size(); d-- > 0;) {
    const Expr& size = value.shape[d];
    if (size == 1) continue;
    if (value.strides[d] != stride && value.strides[d] != nonzero) return false;
    stride = value.strides[d] * size;
    nonzero = value.strides[d] * Expr::call("max", {1, size});
  }
  return true;
}

Expr rounded_up(const Expr& size, std::int64_t unit) {
  if (const auto known = size.as_integer()) return (*known + unit - 1) / unit * unit;
  return Expr::call("floordiv", {size + (unit - 1), unit}) * unit;
}

}  // namespace lowtide
