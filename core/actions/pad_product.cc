#include "core/actions/pad_product.h"

#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "core/actions/node_builder.h"

namespace lowtide {
namespace {

class Padder {
 public:
  explicit Padder(Graph& graph) : graph_(graph), build_(graph) {}

  void pad(NodeId n, const MatrixProduct& product, std::string_view letters) {
    std::array<Expr, 3> extra;
    for (std::size_t d = 0; d < extra.size(); ++d) {
      if (letters.find("mkn"[d]) == std::string_view::npos) continue;
      extra[d] = rounded_up(product.sizes[d], kProductAlignment) - product.sizes[d];
    }
    build_.move_to(n);
    const Node node = graph_.nodes[n];
    std::vector<Argument> arguments = node.arguments;
    auto argument = arguments.begin();
    if (product.bias != kNone) {
      *argument++ = arg::value(extra[2] == 0 ? product.bias : build_.pad(product.bias, {extra[2]}));
    }
    *argument++ = arg::value(padded(product.left, extra[0], extra[1], node));
    *argument = arg::value(padded(product.right, extra[1], extra[2], node));
    const auto& [rows, inner, columns] = product.sizes;
    const ValueId whole =
        build_.compute(node.op, std::move(arguments), build_.type(node.results.front()).dtype,
                       {rows + extra[0], columns + extra[2]});
    build_.replace_by_copy(n, build_.narrow(build_.narrow(whole, 0, rows), 1, columns));
  }

  void finish() { build_.finish(); }

 private:
  // A matrix keeps its orientation in memory, so that it and its transpose share one copy.
  ValueId padded(ValueId matrix, Expr rows, Expr columns, const Node& reader) {
    if (rows == 0 && columns == 0) return matrix;
    bool flipped = false;
    for (; !graph_.is_input(matrix); flipped = !flipped) {
      const Node& producer = graph_.nodes[graph_.values[matrix].producer];
      if (producer.op != "aten.t.default") break;
      matrix = operands(producer).front();
    }
    const bool turned = is_column_major(graph_.values[matrix]);
    if (flipped != turned) std::swap(rows, columns);
    auto& [copy, phase] = copies_[{matrix, rows.text(), columns.text(), reader.provider}];
    if (!copy || reader.phase < phase) {
      copy = build_.pad(turned ? build_.transpose(matrix, 0, 1) : matrix, {rows, columns});
      phase = reader.phase;
    }
    return flipped != turned ? build_.transpose(*copy, 0, 1) : *copy;
  }

  Graph& graph_;
  NodeBuilder build_;
  std::map<std::tuple<ValueId, std::string, std::string, std::string>,
           std::pair<std::optional<ValueId>, Phase>>
      copies_;
};

}  // namespace

std::optional<MatrixProduct> as_matrix_product(const Graph& graph, NodeId n) {
  const Node& node = graph.nodes[n];
  const bool has_bias = node.op == "aten.addmm.default";
  if (!has_bias && node.op != "aten.mm.default") return std::nullopt;
  const std::vector<ValueId> read = operands(node);
  if (read.size() != (has_bias ? 3U : 2U) || node.arguments.size() < read.size() ||
      node.results.size() != 1 || node.results.front() == kNone) {
    return std::nullopt;
  }
  MatrixProduct product{has_bias ? read.front() : kNone, read[read.size() - 2], read.back()};
  const std::vector<Expr>& left = graph.values[product.left].shape;
  const std::vector<Expr>& right = graph.values[product.right].shape;
  if (left.size() != 2 || right.size() != 2) return std::nullopt;
  if (has_bias && graph.values[product.bias].shape != std::vector{right[1]}) return std::nullopt;
  product.sizes = {left[0], left[1], right[1]};
  return product;
}

bool is_column_major(const Value& matrix) {
  return matrix.strides[0] == 1 && matrix.strides[1] != 1;
}

void pad_product(Graph& graph, std::span<const Record> records,
                 std::vector<SkippedRecord>& skipped) {
  const NodeIndex index(graph);
  Padder padder(graph);
  std::set<NodeId> done;
  for (const Record& record : records) {
    const std::vector<NodeId> nodes = index.find(record, skipped);
    if (nodes.size() != record.nodes.size()) continue;
    const auto product = nodes.size() == 1 ? as_matrix_product(graph, nodes[0]) : std::nullopt;
    if (!product || !record.parameters.contains("sizes") || !done.insert(nodes[0]).second) {
      skipped.push_back({record, "it does not name one matrix product and its sizes"});
      continue;
    }
    padder.pad(nodes[0], *product, record.parameters.at("sizes"));
  }
  padder.finish();
}

}  // namespace lowtide
