#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "core/graph_text.h"
#include "core/line_reader.h"
#include "core/verifier.h"

namespace lowtide {
namespace {

class Parser {
 public:
  Graph parse(std::string_view text) {
    for (int number = 1; !text.empty(); ++number) {
      const std::size_t end = std::min(text.find('\n'), text.size());
      in_ = LineReader(text.substr(0, end));
      text.remove_prefix(std::min(end + 1, text.size()));
      try {
        if (!in_.at_end()) read_line();
        if (!in_.at_end()) throw GraphError("expected the end of the line");
      } catch (const GraphError& error) {
        throw GraphError(concat("line ", number, ", column ", in_.column(), ": ", error.what()));
      }
    }
    if (!has_header_) throw GraphError("the text is empty");
    verify(graph_);
    return std::move(graph_);
  }

 private:
  void read_line() {
    if (!has_header_) {
      read_header();
    } else if (in_.accept("symbol")) {
      read_symbol();
    } else if (in_.accept("scope")) {
      read_scope();
    } else if (in_.accept("input")) {
      read_input();
    } else if (in_.accept("output")) {
      const ValueId value = reference();
      graph_.outputs.push_back({value, in_.accept("updates") ? in_.index() : kNone});
    } else if (in_.accept("forward")) {
      phase_ = Phase::kForward;
    } else if (in_.accept("backward")) {
      phase_ = Phase::kBackward;
    } else {
      read_node();
    }
  }

  void read_header() {
    if (!in_.accept("lowtide")) throw GraphError("this is not a Lowtide graph");
    if (const int version = in_.index(); version != kGraphTextVersion) {
      throw GraphError(concat("the graph has format version ", version,
                              ", and this Lowtide reads version ", kGraphTextVersion));
    }
    has_header_ = true;
  }

  void read_symbol() {
    Symbol symbol{.name = in_.word()};
    in_.expect("=");
    symbol.hint = in_.number();
    symbol.data_dependent = in_.accept("dynamic");
    if (in_.accept("max")) symbol.upper_bound = in_.expression();
    if (in_.accept("label")) symbol.label = in_.quoted();
    graph_.symbols.push_back(std::move(symbol));
  }

  void read_scope() {
    if (std::cmp_not_equal(in_.index(), graph_.scopes.size())) {
      throw GraphError(concat("expected scope ", graph_.scopes.size()));
    }
    Scope scope{.path = in_.quoted(), .type = in_.quoted()};
    if (in_.accept("in")) scope.parent = in_.index();
    graph_.scopes.push_back(std::move(scope));
  }

  void read_input() {
    Input input{.value = definition(value_name(), kNone)};
    if (in_.accept("parameter")) input.kind = InputKind::kParameter;
    if (in_.accept("buffer")) input.kind = InputKind::kBuffer;
    if (in_.next_is('"')) input.label = in_.quoted();
    graph_.inputs.push_back(std::move(input));
  }

  void read_node() {
    Node node{.phase = phase_};
    if (in_.next_is('%') || in_.accept("_")) {
      if (in_.next_is('%')) {
        read_result(node);
      } else {
        node.results.push_back(kNone);
      }
      while (in_.accept(",")) read_result(node);
      in_.expect("=");
    }
    node.op = in_.word();
    in_.expect("(");
    node.arguments = list(")", [&] { return argument(0); });
    if (in_.accept("{")) {
      read_attribute(node);
      while (in_.accept(",")) read_attribute(node);
      in_.expect("}");
    }
    graph_.nodes.push_back(std::move(node));
  }

  void read_result(Node& node) {
    const auto producer = static_cast<NodeId>(graph_.nodes.size());
    if (in_.accept("_")) {
      node.results.push_back(kNone);
      return;
    }
    std::string name = value_name();
    if (in_.accept("=>")) {
      node.writes.push_back({find(name), definition(value_name(), producer)});
    } else {
      node.results.push_back(definition(std::move(name), producer));
    }
  }

  void read_attribute(Node& node) {
    const std::string name = in_.word();
    const bool has_value = in_.accept("=");
    if (has_value && (name == "scope" || name == "call")) {
      (name == "scope" ? node.scope : node.call) = in_.index();
    } else if (has_value && (name == "origin" || name == "at")) {
      (name == "origin" ? node.origin : node.location) = in_.quoted();
    } else if (has_value && name == "scratch") {
      node.scratch = in_.expression();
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

  template <typename Read>
  auto list(std::string_view close, const Read& read) -> std::vector<decltype(read())> {
    std::vector<decltype(read())> items;
    while (!in_.accept(close)) {
      if (!items.empty()) in_.expect(",");
      items.push_back(read());
    }
    return items;
  }

  Argument argument(int depth) {
    if (depth > LineReader::kMaxDepth) {
      throw GraphError(concat("nested more than ", LineReader::kMaxDepth, " deep"));
    }
    if (in_.accept("None")) return {};
    if (in_.accept("true")) return {true};
    if (in_.accept("false")) return {false};
    if (in_.next_is('"')) return {in_.quoted()};
    if (in_.next_is('%')) return {ValueRef{reference()}};
    if (in_.accept("[")) return {list("]", [&] { return argument(depth + 1); })};
    return {in_.expression()};
  }

  std::vector<Expr> sizes() {
    in_.expect("[");
    return list("]", [&] { return in_.expression(); });
  }

  std::string value_name() {
    in_.expect("%");
    return in_.word();
  }

  ValueId find(const std::string& name) const {
    const auto found = ids_.find(name);
    if (found == ids_.end()) throw GraphError(concat("%", name, " is not defined"));
    return found->second;
  }

  ValueId reference() { return find(value_name()); }

  ValueId definition(std::string name, NodeId producer) {
    const auto id = static_cast<ValueId>(graph_.values.size());
    Value value{.name = std::move(name), .root = id, .producer = producer};
    in_.expect(":");
    if (in_.accept("scalar")) {
      value.kind = ValueKind::kScalar;
    } else if (in_.accept("context")) {
      value.kind = ValueKind::kContext;
      if (in_.accept("on")) value.device = in_.quoted();
      in_.expect("bytes");
      value.bytes = in_.expression();
    } else {
      read_tensor_type(value);
    }
    if (!ids_.emplace(value.name, id).second) {
      throw GraphError(concat("%", value.name, " is defined twice"));
    }
    graph_.values.push_back(std::move(value));
    return id;
  }

  void read_tensor_type(Value& value) {
    value.dtype = in_.word();
    const Bytes element = element_bytes(value.dtype);
    value.shape = sizes();
    value.strides = in_.accept("strides") ? sizes() : contiguous_strides(value.shape);
    if (in_.accept("on")) value.device = in_.quoted();
    if (in_.accept("view")) {
      value.root = reference();
    } else {
      value.bytes = in_.accept("bytes") ? in_.expression() : product(value.shape) * element;
    }
  }

  LineReader in_{""};
  Graph graph_;
  std::unordered_map<std::string, ValueId> ids_;
  Phase phase_ = Phase::kForward;
  bool has_header_ = false;
};

}  // namespace

Graph parse_graph(std::string_view text) {
  return Parser().parse(text);
}

}  // namespace lowtide
