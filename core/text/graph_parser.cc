#include "core/text/graph_parser.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "core/error.h"
#include "core/ir/verifier.h"
#include "core/text/graph_text.h"

namespace lowtide {
namespace {

// Each body holds a copy of what it inherits, so a short text could ask for any amount of memory.
constexpr std::size_t kMaxInheritedBytes = std::size_t{512} << 20;

std::size_t size_of(const Symbol& symbol) {
  return sizeof(Symbol) + symbol.name.size() + symbol.label.size();
}

std::size_t size_of(const Scope& scope) {
  return sizeof(Scope) + scope.path.size() + scope.type.size();
}

std::vector<Expr> read_sizes(LineReader& in) {
  in.expect("[");
  return in.list("]", [&] { return in.expression(); });
}

std::string read_name(LineReader& in) {
  in.expect("%");
  return in.word();
}

std::string* text_attribute(Node& node, std::string_view name) {
  if (name == "origin") return &node.origin;
  if (name == "at") return &node.location;
  if (name == "formula") return &node.formula;
  if (name == "annotation") return &node.annotation;
  return name == "provider" ? &node.provider : nullptr;
}

void read_attribute(LineReader& in, Node& node) {
  const std::string name = in.word();
  const bool has_value = in.accept("=");
  if (has_value && (name == "scope" || name == "call")) {
    (name == "scope" ? node.scope : node.call) = in.index();
  } else if (std::string* text = text_attribute(node, name); has_value && text != nullptr) {
    *text = in.quoted();
  } else if (has_value && name == "scratch") {
    node.scratch = in.expression();
  } else if (!has_value && name == "random") {
    node.random = true;
  } else if (!has_value && name == "pointwise") {
    node.pointwise = true;
  } else if (!has_value && name == "effect") {
    node.effect = true;
  } else {
    throw GraphError(concat("unknown attribute '", name, "'"));
  }
}

}  // namespace

GraphParser::GraphParser(GraphParser* outer)
    : outer_(outer), depth_(outer == nullptr ? 0 : outer->depth_ + 1) {
  if (depth_ > kMaxBodyDepth) {
    throw GraphError(concat("bodies are nested more than ", kMaxBodyDepth, " deep"));
  }
  if (outer != nullptr && (outer->graph_.nodes.empty() || outer->graph_.nodes.back().body)) {
    throw GraphError("a body must follow its node");
  }
}

void GraphParser::read_item(LineReader& in) {
  if (read_declaration(in)) return;
  if (in.accept("input")) {
    read_input(in);
  } else if (in.accept("output")) {
    read_output(in, reference(in));
  } else if (in.accept("forward")) {
    phase_ = Phase::kForward;
  } else if (in.accept("backward")) {
    phase_ = Phase::kBackward;
  } else {
    read_node(in, phase_);
  }
}

bool GraphParser::read_declaration(LineReader& in) {
  if (in.accept("symbol")) {
    Symbol symbol{.name = in.word()};
    in.expect("=");
    symbol.hint = in.number();
    symbol.data_dependent = in.accept("dynamic");
    if (in.accept("max")) symbol.upper_bound = in.expression();
    if (in.accept("label")) symbol.label = in.quoted();
    graph_.symbols.push_back(std::move(symbol));
    return true;
  }
  if (!in.accept("scope")) return false;
  if (std::cmp_not_equal(in.index(), graph_.scopes.size())) {
    throw GraphError(concat("expected scope ", graph_.scopes.size()));
  }
  Scope scope{.path = in.quoted(), .type = in.quoted()};
  if (in.accept("in")) scope.parent = in.index();
  graph_.scopes.push_back(std::move(scope));
  return true;
}

ValueId GraphParser::read_input(LineReader& in) {
  Input input{.value = definition(in, read_name(in), kNone)};
  if (in.accept("parameter")) input.kind = InputKind::kParameter;
  if (in.accept("buffer")) input.kind = InputKind::kBuffer;
  if (in.next_is('"')) input.label = in.quoted();
  return graph_.inputs.emplace_back(std::move(input)).value;
}

void GraphParser::read_output(LineReader& in, ValueId value) {
  graph_.outputs.push_back({value, in.accept("updates") ? in.index() : kNone});
}

Node& GraphParser::read_node(LineReader& in, Phase phase, std::span<const ValueId> operands) {
  if (outer_ != nullptr && phase != Phase::kForward) throw GraphError("a body has no backward");
  operands_ = operands;
  Node node{.phase = phase};
  const bool is_undefined = in.accept("_");
  if (is_undefined || in.next_is('%') || in.next_is('$')) {
    if (is_undefined) {
      node.results.push_back(kNone);
    } else {
      read_result(in, node);
    }
    while (in.accept(",")) read_result(in, node);
    in.expect("=");
  }
  node.op = in.word();
  in.expect("(");
  node.arguments = in.list(")", [&] { return argument(in, 0); });
  if (in.accept("{")) {
    read_attribute(in, node);
    while (in.accept(",")) read_attribute(in, node);
    in.expect("}");
  }
  operands_ = {};
  return graph_.nodes.emplace_back(std::move(node));
}

void GraphParser::read_body_header(LineReader& in) {
  const auto positions = [&] {
    in.expect("[");
    return in.list("]", [&] { return in.index(); });
  };
  if (in.accept("reusable")) reusable_ = positions();
  if (in.accept("recomputed_from")) recomputed_from_ = positions();
}

void GraphParser::read_result(LineReader& in, Node& node) {
  const auto producer = static_cast<NodeId>(graph_.nodes.size());
  if (in.accept("_")) {
    node.results.push_back(kNone);
    return;
  }
  ValueId target = kNone;
  if (in.next_is('$')) {
    target = reference(in);
    in.expect("=>");
  } else if (std::string name = read_name(in); in.accept("=>")) {
    target = find(name);
  } else {
    node.results.push_back(definition(in, std::move(name), producer));
    return;
  }
  node.writes.push_back({target, definition(in, read_name(in), producer)});
}

Argument GraphParser::argument(LineReader& in, int depth) const {
  if (depth > LineReader::kMaxDepth) {
    throw GraphError(concat("nested more than ", LineReader::kMaxDepth, " deep"));
  }
  if (in.accept("None")) return {};
  if (in.accept("true")) return {true};
  if (in.accept("false")) return {false};
  if (in.next_is('"')) return {in.quoted()};
  if (in.next_is('%') || in.next_is('$')) return {ValueRef{reference(in)}};
  if (in.accept("[")) return {in.list("]", [&] { return argument(in, depth + 1); })};
  return {in.expression()};
}

ValueId GraphParser::find(const std::string& name) const {
  const auto found = ids_.find(name);
  if (found == ids_.end()) throw GraphError(concat("%", name, " is not defined"));
  return found->second;
}

ValueId GraphParser::reference(LineReader& in) const {
  if (!in.accept("$")) return find(read_name(in));
  const int position = in.index();
  if (std::cmp_greater_equal(position, operands_.size())) {
    throw GraphError(concat("there is no operand ", position));
  }
  return operands_[position];
}

ValueId GraphParser::definition(LineReader& in, std::string name, NodeId producer) {
  const auto id = static_cast<ValueId>(graph_.values.size());
  Value value{.name = std::move(name), .root = id, .producer = producer};
  in.expect(":");
  if (in.accept("scalar")) {
    value.kind = ValueKind::kScalar;
  } else if (in.accept("context")) {
    value.kind = ValueKind::kContext;
    if (in.accept("on")) value.device = in.quoted();
    in.expect("bytes");
    value.bytes = in.expression();
  } else {
    read_tensor_type(in, value);
  }
  if (!ids_.emplace(value.name, id).second) {
    throw GraphError(concat("%", value.name, " is defined twice"));
  }
  graph_.values.push_back(std::move(value));
  return id;
}

void GraphParser::read_tensor_type(LineReader& in, Value& value) const {
  value.dtype = in.word();
  const Bytes element = element_bytes(value.dtype);
  value.shape = read_sizes(in);
  if (value.shape.size() > kMaxRank) {
    throw GraphError(concat("a tensor has more than ", kMaxRank, " dimensions"));
  }
  value.strides = in.accept("strides") ? read_sizes(in) : contiguous_strides(value.shape);
  if (in.accept("on")) value.device = in.quoted();
  if (in.accept("view")) {
    value.root = reference(in);
  } else {
    value.bytes = in.accept("bytes") ? in.expression() : product(value.shape) * element;
  }
}

template <typename Item>
void GraphParser::inherit(std::vector<Item> Graph::* items) {
  if (!(graph_.*items).empty()) return;
  GraphParser* at = this;
  for (; at->outer_ != nullptr; at = at->outer_) {
    if ((graph_.*items).empty()) graph_.*items = at->outer_->graph_.*items;
  }
  for (const Item& item : graph_.*items) at->inherited_bytes_ += size_of(item);
  if (at->inherited_bytes_ > kMaxInheritedBytes) {
    throw GraphError(concat("the bodies inherit more than ", kMaxInheritedBytes >> 20, " MiB"));
  }
}

Graph GraphParser::finish() {
  verify(graph_);
  return std::move(graph_);
}

void GraphParser::finish_body() {
  inherit(&Graph::symbols);
  if (std::ranges::any_of(graph_.nodes, [](const Node& node) { return node.scope != kNone; })) {
    inherit(&Graph::scopes);
  }
  for (const std::vector<int>* positions : {&reusable_, &recomputed_from_}) {
    for (const int position : *positions) {
      if (std::cmp_less(position, graph_.inputs.size())) continue;
      throw GraphError(concat("the body has no operand ", position));
    }
  }
  Node& node = outer_->graph_.nodes.back();
  if (graph_.inputs.size() != operands(node).size() || graph_.outputs.empty() ||
      graph_.outputs.size() != defined_values(node).size()) {
    throw GraphError("the node needs a body with its operands and results");
  }
  node.body = std::make_shared<const Body>(
      Body{finish(), std::move(reusable_), std::move(recomputed_from_)});
}

Graph parse_graph(std::string_view text) {
  std::deque<GraphParser> open;  // The graph, and the bodies that have not ended.
  for_each_line(text, [&](LineReader& in) {
    if (open.empty()) {
      if (!in.accept("lowtide")) throw GraphError("this is not a Lowtide graph");
      check_format_version("graph", in.index(), kGraphTextVersion);
      open.emplace_back();
    } else if (in.accept("body")) {
      open.emplace_back(&open.back()).read_body_header(in);
    } else if (in.accept("end")) {
      if (open.size() == 1) throw GraphError("no body is open");
      open.back().finish_body();
      open.pop_back();
    } else {
      open.back().read_item(in);
    }
  });
  if (open.empty()) throw GraphError("the text is empty");
  if (open.size() > 1) throw GraphError("the text ends inside a body");
  return open.front().finish();
}

}  // namespace lowtide
