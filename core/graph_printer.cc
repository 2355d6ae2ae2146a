#include <sstream>

#include "core/error.h"
#include "core/graph_text.h"
#include "core/line_reader.h"

namespace lowtide {
namespace {

template <typename Item, typename Text>
std::string joined(const std::vector<Item>& items, const Text& text) {
  std::string result;
  for (const Item& item : items) {
    if (&item != items.data()) result += ", ";
    result += text(item);
  }
  return result;
}

std::string joined(const std::vector<std::string>& items) {
  return joined(items, [](const std::string& item) { return item; });
}

std::string sizes_text(const std::vector<Expr>& sizes) {
  return "[" + joined(sizes, [](const Expr& size) { return size.text(); }) + "]";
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

std::string arguments_text(const Graph& graph, const std::vector<Argument>& arguments) {
  return joined(arguments, [&](const Argument& argument) -> std::string {
    const auto& data = argument.data;
    if (const auto* truth = std::get_if<bool>(&data)) return *truth ? "true" : "false";
    if (const auto* expr = std::get_if<Expr>(&data)) return expr->text();
    if (const auto* string = std::get_if<std::string>(&data)) return quote(*string);
    if (const auto* value = std::get_if<ValueRef>(&data)) return reference(graph, value->id);
    if (const auto* list = std::get_if<Argument::List>(&data)) {
      return "[" + arguments_text(graph, *list) + "]";
    }
    return "None";
  });
}

void print_node(std::ostream& out, const Graph& graph, const Node& node) {
  std::vector<std::string> results;
  results.reserve(node.results.size() + node.writes.size());
  for (const ValueId id : node.results)
    results.push_back(id == kNone ? "_" : definition(graph, id));
  for (const Write& write : node.writes) {
    results.push_back(reference(graph, write.target) + " => " + definition(graph, write.result));
  }
  out << "  " << joined(results) << (results.empty() ? "" : " = ") << node.op << '('
      << arguments_text(graph, node.arguments) << ')';

  std::vector<std::string> attributes;
  if (node.scope != kNone) attributes.push_back(concat("scope=", node.scope));
  if (!node.origin.empty()) attributes.push_back("origin=" + quote(node.origin));
  if (node.call != kNone) attributes.push_back(concat("call=", node.call));
  if (!node.location.empty()) attributes.push_back("at=" + quote(node.location));
  if (node.scratch != 0) attributes.push_back(concat("scratch=", node.scratch));
  if (node.random) attributes.emplace_back("random");
  if (node.pointwise) attributes.emplace_back("pointwise");
  if (node.effect) attributes.emplace_back("effect");
  if (!attributes.empty()) out << " {" << joined(attributes) << '}';
  out << '\n';
}

void print_declarations(std::ostream& out, const Graph& graph) {
  for (const Symbol& symbol : graph.symbols) {
    const auto* integer = std::get_if<std::int64_t>(&symbol.hint);
    out << "symbol " << symbol.name << " = "
        << (integer != nullptr ? std::to_string(*integer) : real_text(as_double(symbol.hint)));
    if (symbol.data_dependent) out << " dynamic";
    if (symbol.upper_bound) out << " max " << *symbol.upper_bound;
    if (!symbol.label.empty()) out << " label " << quote(symbol.label);
    out << '\n';
  }
  for (std::size_t s = 0; s < graph.scopes.size(); ++s) {
    const Scope& scope = graph.scopes[s];
    out << "scope " << s << ' ' << quote(scope.path) << ' ' << quote(scope.type);
    if (scope.parent != kNone) out << " in " << scope.parent;
    out << '\n';
  }
  for (const Input& input : graph.inputs) {
    out << "input " << definition(graph, input.value);
    if (input.kind == InputKind::kParameter) out << " parameter";
    if (input.kind == InputKind::kBuffer) out << " buffer";
    if (!input.label.empty()) out << ' ' << quote(input.label);
    out << '\n';
  }
}

}  // namespace

std::string to_text(const Graph& graph) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << "lowtide " << kGraphTextVersion << '\n';
  print_declarations(out, graph);
  for (const Phase phase : {Phase::kForward, Phase::kBackward}) {
    out << (phase == Phase::kForward ? "forward\n" : "backward\n");
    for (const Node& node : graph.nodes) {
      if (node.phase == phase) print_node(out, graph, node);
    }
  }
  for (const Output& output : graph.outputs) {
    out << "output " << reference(graph, output.value);
    if (output.updates != kNone) out << " updates " << output.updates;
    out << '\n';
  }
  return out.str();
}

}  // namespace lowtide
