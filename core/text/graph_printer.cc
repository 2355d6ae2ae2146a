#include <algorithm>
#include <functional>
#include <utility>

#include "core/error.h"
#include "core/strings.h"
#include "core/text/graph_text.h"
#include "core/text/line_reader.h"

namespace lowtide {
namespace {

std::string sizes_text(const std::vector<Expr>& sizes) {
  return "[" + joined(sizes, ", ", &Expr::text) + "]";
}

std::string reference(const Graph& graph, ValueId id) {
  return "%" + graph.values[id].name;
}

std::string definition(const Graph& graph, ValueId id) {
  const Value& value = graph.values[id];
  const std::string device = value.device == "cpu" ? "" : " on " + quote(value.device);
  std::string text = reference(graph, id) + ": ";
  if (value.kind == ValueKind::kScalar) return text + "scalar";
  if (value.kind == ValueKind::kContext)
    return concat(text, "context", device, " bytes ", value.bytes);
  text += value.dtype + sizes_text(value.shape);
  if (value.strides != contiguous_strides(value.shape))
    text += " strides" + sizes_text(value.strides);
  text += device;
  if (value.root != id) return text + " view " + reference(graph, value.root);
  if (value.bytes != product(value.shape) * element_bytes(value.dtype)) {
    text += " bytes " + value.bytes.text();
  }
  return text;
}

using NameOperand = std::function<std::string(ValueId)>;

std::string arguments_text(const std::vector<Argument>& arguments, const NameOperand& name) {
  return joined(arguments, ", ", [&](const Argument& argument) -> std::string {
    const auto& data = argument.data;
    if (const auto* truth = std::get_if<bool>(&data)) return *truth ? "true" : "false";
    if (const auto* expr = std::get_if<Expr>(&data)) return expr->text();
    if (const auto* string = std::get_if<std::string>(&data)) return quote(*string);
    if (const auto* value = std::get_if<ValueRef>(&data)) return name(value->id);
    if (const auto* list = std::get_if<Argument::List>(&data)) {
      return "[" + arguments_text(*list, name) + "]";
    }
    return "None";
  });
}

std::string attributes_text(const Node& node, bool with_annotation) {
  std::vector<std::string> attributes;
  if (node.scope != kNone) attributes.push_back("scope=" + std::to_string(node.scope));
  if (!node.origin.empty()) attributes.push_back("origin=" + quote(node.origin));
  if (node.call != kNone) attributes.push_back("call=" + std::to_string(node.call));
  if (!node.location.empty()) attributes.push_back("at=" + quote(node.location));
  if (with_annotation && !node.annotation.empty()) {
    attributes.push_back("annotation=" + quote(node.annotation));
  }
  if (!node.provider.empty()) attributes.push_back("provider=" + quote(node.provider));
  if (!node.formula.empty()) attributes.push_back("formula=" + quote(node.formula));
  if (node.scratch != 0) attributes.push_back("scratch=" + node.scratch.text());
  if (node.random) attributes.emplace_back("random");
  if (node.pointwise) attributes.emplace_back("pointwise");
  if (node.effect) attributes.emplace_back("effect");
  return joined(attributes, ", ");
}

std::string symbol_lines(const Graph& graph) {
  std::string out;
  for (const Symbol& symbol : graph.symbols) {
    out += "symbol " + symbol.name + " = " + number_text(symbol.hint);
    if (symbol.data_dependent) out += " dynamic";
    if (symbol.upper_bound) out += " max " + symbol.upper_bound->text();
    if (!symbol.label.empty()) out += " label " + quote(symbol.label);
    out += '\n';
  }
  return out;
}

std::string scope_lines(const Graph& graph) {
  std::string out;
  for (std::size_t s = 0; s < graph.scopes.size(); ++s) {
    const Scope& scope = graph.scopes[s];
    out += "scope " + std::to_string(s) + ' ' + quote(scope.path) + ' ' + quote(scope.type);
    if (scope.parent != kNone) out += " in " + std::to_string(scope.parent);
    out += '\n';
  }
  return out;
}

void print(std::string& out, const Graph& graph, text::Declarations inherited, int depth) {
  const auto line = [&](int level, std::string_view content) {
    out.append(2 * static_cast<std::size_t>(level), ' ').append(content) += '\n';
  };
  const int level = depth == 0 ? 0 : depth + 1;
  const std::string declared = text::declarations(graph, inherited);
  for (std::size_t at = 0; at < declared.size(); at = declared.find('\n', at) + 1) {
    line(level, std::string_view(declared).substr(at, declared.find('\n', at) - at));
  }
  for (const Input& input : graph.inputs) line(level, "input " + text::input(graph, input));
  for (const Phase phase : {Phase::kForward, Phase::kBackward}) {
    if (depth == 0) line(0, phase == Phase::kForward ? "forward" : "backward");
    for (const Node& node : graph.nodes) {
      if (node.phase != phase) continue;
      line(depth + 1, text::node(node.op, text::node_parts(graph, node, false)));
      if (!node.body) continue;
      line(depth + 1, "body" + text::body_header(*node.body));
      print(out, node.body->graph, inherited, depth + 1);
      line(depth + 1, "end");
    }
  }
  for (const auto& [value, updates] : graph.outputs) {
    line(level, "output " + reference(graph, value) +
                    (updates == kNone ? "" : " updates " + std::to_string(updates)));
  }
}

}  // namespace

std::string text::declarations(const Graph& graph, Declarations& inherited) {
  std::string out;
  const auto declare = [&](std::string lines, std::string& known) {
    if (lines.empty() || lines == known) return;
    out += lines;
    known = std::move(lines);
  };
  declare(symbol_lines(graph), inherited.symbols);
  declare(scope_lines(graph), inherited.scopes);
  return out;
}

std::string text::input(const Graph& graph, const Input& input) {
  std::string out = definition(graph, input.value);
  if (input.kind == InputKind::kParameter) out += " parameter";
  if (input.kind == InputKind::kBuffer) out += " buffer";
  return input.label.empty() ? out : out + ' ' + quote(input.label);
}

std::string text::body_header(const Body& body) {
  const auto positions = [](const std::string& name, const std::vector<int>& items) {
    if (items.empty()) return std::string();
    return ' ' + name + '[' + joined(items, ", ", [](int item) { return std::to_string(item); }) +
           ']';
  };
  return positions("reusable", body.reusable) + positions("recomputed_from", body.recomputed_from);
}

text::NodeParts text::node_parts(const Graph& graph, const Node& node, bool standalone) {
  std::vector<std::string> results;
  results.reserve(node.results.size() + node.writes.size());
  for (const ValueId id : node.results) {
    results.push_back(id == kNone ? "_" : definition(graph, id));
  }
  for (const auto& [target, result] : node.writes) {
    const std::vector<ValueId> read = operands(node);
    const auto position = std::ranges::find(read, target) - read.begin();
    results.push_back((standalone ? "$" + std::to_string(position) : reference(graph, target)) +
                      " => " + definition(graph, result));
  }
  int position = 0;
  const auto name = [&](ValueId id) {
    return standalone ? "$" + std::to_string(position++) : reference(graph, id);
  };
  return {joined(results, ", "), arguments_text(node.arguments, name),
          attributes_text(node, !standalone)};
}

std::string text::node(std::string_view op, const NodeParts& parts) {
  std::string out = parts.results.empty() ? "" : parts.results + " = ";
  out.append(op) += '(' + parts.arguments + ')';
  return parts.attributes.empty() ? out : out + " {" + parts.attributes + '}';
}

std::string to_text(const Graph& graph) {
  std::string out = concat("lowtide ", kGraphTextVersion, '\n');
  print(out, graph, {}, 0);
  return out;
}

}  // namespace lowtide
