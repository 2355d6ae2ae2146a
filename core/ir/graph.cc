#include "core/ir/graph.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"

namespace lowtide {

bool Graph::is_view(NodeId node) const {
  const std::vector<ValueId>& results = nodes[node].results;
  return std::ranges::any_of(results, [&](ValueId v) { return v != kNone && root(v) != v; });
}

const std::string& Graph::module_path(NodeId node) const {
  static const std::string no_path;
  return nodes[node].scope == kNone ? no_path : scopes[nodes[node].scope].path;
}

std::string Graph::describe(NodeId node) const {
  const Node& described = nodes[node];
  const std::vector<ValueId> defined = defined_values(described);
  std::string text = defined.empty() ? "" : concat("%", values[defined.front()].name, " = ");
  text += described.op;
  if (described.op == ops::kPython || described.op == ops::kPythonBackward) {
    text += concat(" of ", described.origin);
  }
  if (!module_path(node).empty()) text += concat(" in ", module_path(node));
  if (!described.location.empty()) text += concat(" (", described.location, ")");
  return text;
}

std::vector<ValueId> operands(const Node& node) {
  std::vector<ValueId> found;
  for_each_leaf(node.arguments, [&](const Argument& argument) {
    if (const auto* value = std::get_if<ValueRef>(&argument.data)) found.push_back(value->id);
  });
  return found;
}

void replace_operands(Node& node, const std::vector<ValueId>& values) {
  auto next = values.begin();
  for_each_leaf(node.arguments, [&](Argument& argument) {
    if (auto* reference = std::get_if<ValueRef>(&argument.data)) reference->id = *next++;
  });
}

std::vector<ValueId> defined_values(const Node& node) {
  std::vector<ValueId> found = node.results;
  std::erase(found, kNone);
  for (const Write& write : node.writes) found.push_back(write.result);
  return found;
}

bool hands_over(const Node& node) {
  return node.op == ops::kTangent || node.op == ops::kShare || node.op == ops::kGradient;
}

int index_argument(const Node& node) {
  const auto* expr = node.arguments.empty() ? nullptr : std::get_if<Expr>(&node.arguments[0].data);
  const std::int64_t index = expr != nullptr ? expr->as_integer().value_or(-1) : -1;
  if (index < 0 || !std::in_range<int>(index)) {
    throw GraphError(concat(node.op, " needs an index as its first argument"));
  }
  return static_cast<int>(index);
}

Bytes element_bytes(std::string_view dtype) {
  static constexpr std::array<std::pair<std::string_view, Bytes>, 17> kSizes{{
      {"float32", 4},
      {"bfloat16", 2},
      {"float16", 2},
      {"float64", 8},
      {"int64", 8},
      {"int32", 4},
      {"int16", 2},
      {"int8", 1},
      {"uint64", 8},
      {"uint32", 4},
      {"uint16", 2},
      {"uint8", 1},
      {"bool", 1},
      {"complex32", 4},
      {"complex64", 8},
      {"complex128", 16},
      {"float4_e2m1fn_x2", 1},
  }};
  for (const auto& [name, size] : kSizes) {
    if (name == dtype) return size;
  }
  if (dtype.starts_with("float8_")) return 1;
  throw GraphError(concat("unknown dtype '", dtype, "'"));
}

std::vector<Expr> contiguous_strides(const std::vector<Expr>& shape) {
  std::vector<Expr> strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

Bindings complete_bindings(const Graph& graph, Bindings known) {
  for (const Symbol& symbol : graph.symbols) {
    if (known.contains(symbol.name)) continue;
    const Number value = symbol.upper_bound ? symbol.upper_bound->evaluate(known) : symbol.hint;
    known.emplace(symbol.name, value);
  }
  return known;
}

std::string labelled_text(const Graph& graph, const Expr& expr) {
  std::unordered_map<std::string, Expr> labels;
  for (const Symbol& symbol : graph.symbols) {
    if (!symbol.label.empty()) labels.emplace(symbol.name, Expr::symbol(symbol.label));
  }
  return expr.substitute(labels).text();
}

}  // namespace lowtide
