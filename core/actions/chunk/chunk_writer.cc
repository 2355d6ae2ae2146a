#include "core/actions/chunk/chunk_writer.h"

#include <algorithm>
#include <utility>

#include "core/actions/node_builder.h"

namespace lowtide {
namespace {

std::vector<Expr> with_lead(std::vector<Expr> lead, const Value& value, RowAxis axis) {
  lead.insert(lead.end(), value.shape.begin() + axis + 1, value.shape.end());
  return lead;
}

}  // namespace

ChunkWriter::ChunkWriter(Graph& graph, GraphEditor& editor, const ChunkRegion& region,
                         std::int64_t chunk_rows)
    : anchor(region.seed),
      graph_(graph),
      editor_(editor),
      region_(region),
      chunk_rows_(chunk_rows),
      first_node_(graph.nodes.size()) {
  const Value& seed = graph.values[defined_values(graph.nodes[region.seed]).front()];
  name_ = seed.name + "_chunked";
  device_ = seed.device;
  symbol_ = declare_chunk_rows(graph, seed.name, seed.shape.front(), chunk_rows);
}

ChunkedNode ChunkWriter::loop(ChunkedNode::Mode mode) const {
  return {.mode = mode,
          .rows = region_.rules.rows(),
          .chunk_rows = chunk_rows_,
          .symbol = symbol_.name};
}

ValueId ChunkWriter::tensor(const std::string& dtype, std::vector<Expr> shape) {
  return editor_.add_tensor(name_, dtype, device_, std::move(shape));
}

ValueId ChunkWriter::placeholder(const std::string& dtype, std::vector<Expr> shape) {
  const ValueId id = tensor(dtype, std::move(shape));
  Value& value = graph_.values[id];
  std::ranges::fill(value.strides, 0);
  value.bytes = element_bytes(value.dtype);
  return id;
}

ValueId ChunkWriter::emit(std::string op, std::vector<Argument> arguments, const std::string& dtype,
                          std::vector<Expr> shape) {
  const ValueId result = tensor(dtype, std::move(shape));
  editor_.add_node({.op = std::move(op), .arguments = std::move(arguments), .results = {result}},
                   anchor);
  return result;
}

ValueId ChunkWriter::like(ValueId model, std::string op, std::vector<Argument> arguments,
                          std::string dtype) {
  if (dtype.empty()) dtype = graph_.values[model].dtype;
  return emit(std::move(op), std::move(arguments), dtype, graph_.values[model].shape);
}

ValueId ChunkWriter::cast(ValueId value, const std::string& dtype) {
  if (graph_.values[value].dtype == dtype) return value;
  return like(value, "aten._to_copy.default", {arg::value(value), {dtype}, {}, {}, {}, {false}, {}},
              dtype);
}

void ChunkWriter::add_loop(ChunkedNode loop, std::shared_ptr<const Body> body,
                           const std::vector<ValueId>& operands,
                           const std::vector<ValueId>& results) {
  editor_.add_node(loop_node(graph_, std::move(loop), std::move(body), operands, results), anchor);
}

ValueId ChunkWriter::become(ValueId old, ValueId value) {
  const ValueId made = cast(value, std::string(graph_.values[old].dtype));
  graph_.values[old].producer = graph_.values[made].producer;
  for (std::size_t n = first_node_; n < graph_.nodes.size(); ++n) {
    std::ranges::replace(graph_.nodes[n].results, made, old);
    for_each_leaf(graph_.nodes[n].arguments, [&](Argument& argument) {
      auto* reference = std::get_if<ValueRef>(&argument.data);
      if (reference != nullptr && reference->id == made) reference->id = old;
    });
  }
  return made == value ? old : value;
}

ValueId ChunkWriter::view(std::string op, std::vector<Argument> arguments, std::vector<Expr> shape,
                          std::vector<Expr> strides) {
  const ValueId base = std::get<ValueRef>(arguments.front().data).id;
  const ValueId result = like(base, std::move(op), std::move(arguments));
  Value& value = graph_.values[result];
  value.shape = std::move(shape);
  value.strides = std::move(strides);
  value.root = graph_.root(base);
  value.bytes = 0;
  return result;
}

ValueId ChunkWriter::packed(ValueId value) {
  if (is_contiguous(graph_.values[value])) return value;
  return like(value, "aten.clone.default", {arg::value(value), {std::string("contiguous_format")}});
}

ValueId ChunkWriter::cropped(ValueId value, RowAxis axis) {
  const std::optional<Crop>& crop = region_.rules.crop();
  if (!crop) return value;
  const std::vector<Expr> all = with_lead(crop->all, graph_.values[value], axis);
  const std::vector<Expr> kept = with_lead(crop->kept, graph_.values[value], axis);
  std::vector<Expr> strides = contiguous_strides(all);
  const ValueId table =
      view("aten.view.default", {arg::value(packed(value)), arg::numbers(all)}, all, strides);
  std::vector<Argument> slice{arg::value(table), {Expr(crop->dim)}};
  std::ranges::copy(crop->range, std::back_inserter(slice));
  strides[crop->dim] = strides[crop->dim] * std::get<Expr>(crop->range.back().data);
  return packed(view("aten.slice.Tensor", std::move(slice), kept, std::move(strides)));
}

std::vector<Expr> ChunkWriter::cropped_shape(const Value& whole) const {
  return with_lead(region_.rules.crop()->kept, whole, region_.rules.leading_axis(whole));
}

ValueId ChunkWriter::uncropped(ValueId value, const Value& whole) {
  const Crop& crop = *region_.rules.crop();
  const std::vector<Expr> all = with_lead(crop.all, whole, region_.rules.leading_axis(whole));
  std::vector<Argument> arguments{arg::value(value), arg::numbers(all), {Expr(crop.dim)}};
  arguments.push_back(std::holds_alternative<Expr>(crop.range[0].data) ? crop.range[0]
                                                                       : Argument{Expr(0)});
  arguments.push_back(std::holds_alternative<Expr>(crop.range[1].data) ? crop.range[1]
                                                                       : Argument{Expr(INT64_MAX)});
  arguments.push_back(crop.range[2]);
  const ValueId padded =
      emit("aten.slice_backward.default", std::move(arguments), whole.dtype, all);
  if (all == whole.shape) return padded;
  // The region's result owns its storage, which a view would not.
  return emit("aten.view_copy.default", {arg::value(padded), arg::numbers(whole.shape)},
              whole.dtype, whole.shape);
}

}  // namespace lowtide
