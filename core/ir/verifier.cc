#include "core/ir/verifier.h"

#include <algorithm>
#include <set>
#include <unordered_set>
#include <utility>

#include "core/error.h"
#include "core/ir/dataflow.h"

namespace lowtide {
namespace {

template <typename Container>
bool indexes(int index, const Container& container) {
  return index >= 0 && std::cmp_less(index, container.size());
}

class Verifier {
 public:
  explicit Verifier(const Graph& graph) : graph_(graph), defined_(graph.values.size()) {}

  void run() {
    check_references();
    check_symbols();
    for (const Input& input : graph_.inputs) check_input(input);
    const std::vector<std::vector<std::string>> bound = bound_symbols(graph_);
    for (NodeId n = 0; indexes(n, graph_.nodes); ++n) {
      known_.insert(bound[n].begin(), bound[n].end());
      try {
        check_node(n);
      } catch (const GraphError& error) {
        throw GraphError(concat(graph_.describe(n), ": ", error.what()));
      }
    }
    require(std::ranges::count(defined_, false) == 0, "a value is never defined");
    for (const Output& output : graph_.outputs) check_output(output);
  }

 private:
  template <typename... Parts>
  static void require(bool condition, const Parts&... parts) {
    if (!condition) throw GraphError(concat(parts...));
  }

  // Every index is in range, so that the later checks can follow them.
  void check_references() const {
    const auto check = [&](ValueId id) { require(indexes(id, graph_.values), "no value ", id); };
    for (ScopeId s = 0; indexes(s, graph_.scopes); ++s) {
      const ScopeId parent = graph_.scopes[s].parent;
      require(parent >= kNone && parent < s, "scope ", s, " must follow its parent");
    }
    for (const Value& value : graph_.values) check(value.root);
    for (const Input& input : graph_.inputs) check(input.value);
    for (const Output& output : graph_.outputs) check(output.value);
    for (const Node& node : graph_.nodes) {
      require(node.scope == kNone || indexes(node.scope, graph_.scopes), "no scope ", node.scope);
      std::ranges::for_each(operands(node), check);
      std::ranges::for_each(defined_values(node), check);
      for (const Write& write : node.writes) check(write.target);
    }
  }

  void check_symbols() {
    for (const Symbol& symbol : graph_.symbols) {
      std::set<std::string> names;
      if (symbol.upper_bound) symbol.upper_bound->collect_symbols(names);
      for (const std::string& name : names) {
        require(declared_.contains(name), "the bound of ", symbol.name, " uses ", name, " early");
      }
      require(declared_.insert(symbol.name).second, "symbol ", symbol.name, " is declared twice");
      if (!symbol.data_dependent) known_.insert(symbol.name);
    }
  }

  void check_known(const std::set<std::string>& names) const {
    for (const std::string& name : names) {
      require(known_.contains(name), "symbol ", name, " has no value here");
    }
  }

  void define(ValueId id, NodeId producer) {
    const Value& value = graph_.values[id];
    require(!defined_[id] && names_.insert(value.name).second, "%", value.name,
            " is defined twice");
    require(value.producer == producer, "%", value.name, " names the wrong producer");
    require(value.shape.size() == value.strides.size(), "%", value.name,
            " needs one stride per size");
    if (value.kind == ValueKind::kTensor) element_bytes(value.dtype);
    if (value.kind == ValueKind::kScalar) {
      require(declared_.contains(value.name), "scalar %", value.name, " is not a symbol");
    }
    defined_[id] = true;
  }

  void check_input(const Input& input) {
    define(input.value, kNone);
    const Value& value = graph_.values[input.value];
    require(value.root == input.value, "input %", value.name, " cannot be a view");
    std::set<std::string> names;
    for (const Expr& size : value.shape) size.collect_symbols(names);
    check_known(names);
  }

  void check_node(NodeId n) {
    const Node& node = graph_.nodes[n];
    require(n == 0 || graph_.nodes[n - 1].phase <= node.phase, "it follows a backward node");
    const std::vector<ValueId> read = operands(node);
    for (const ValueId id : read) {
      require(defined_[id], "%", graph_.values[id].name, " is read before it is defined");
      require(graph_.values[id].kind != ValueKind::kScalar, "a scalar is read by its symbol");
      if (graph_.is_input(id) && node.op != ops::kSnapshot) read_directly_.insert(id);
    }
    check_known(used_symbols(graph_, node));
    for (const Write& write : node.writes) {
      require(std::ranges::count(read, write.target) > 0, "it writes to what it does not read");
      const Value& before = graph_.values[graph_.root(write.target)];
      const Value& after = graph_.values[write.result];
      require(before.dtype == after.dtype && before.shape == after.shape, "%", after.name,
              " must have the type of %", before.name);
    }
    const bool view = graph_.is_view(n);
    require(!view || (node.writes.empty() && !node.random && !node.effect),
            "a view cannot write, draw or have an effect");
    for (const ValueId id : defined_values(node)) {
      define(id, n);
      const ValueId root = graph_.root(id);
      require(!view || (!read.empty() && root == graph_.root(read.front())),
              "every result of a view must share the storage of its first argument");
      require(view || root == id, "a written storage cannot be a view");
    }
    if (node.op.starts_with("lowtide.")) check_own_op(node, read);
  }

  void check_own_op(const Node& node, const std::vector<ValueId>& read) {
    const bool backward = node.phase == Phase::kBackward;
    const std::size_t results = defined_values(node).size();
    if (node.op == ops::kTangent || node.op == ops::kShare) {
      const int output = index_argument(node);
      require(indexes(output, graph_.outputs), "there is no output ", output);
      require(backward && results == 1 && node.results.size() == 1 && read.size() <= 2,
              "a tangent is one result in backward");
      require(!seeded_.contains(output), "it follows the tangent of output ", output);
      if (node.op == ops::kTangent) seeded_.insert(output);
    } else if (node.op == ops::kGradient) {
      const int input = index_argument(node);
      require(indexes(input, graph_.inputs), "there is no input ", input);
      require(backward && results == 0 && read.size() == 1, "it takes one value in backward");
      require(differentiated_.insert(input).second, "input ", input, " has two gradients");
    } else if (node.op == ops::kSnapshot) {
      require(!backward && results == 1 && read.size() == 1 && graph_.is_input(read.front()),
              "it copies one input in forward");
    } else if (node.op == ops::kExpect) {
      require(!backward && results == 0 && read.size() == 1 && node.arguments.size() == 2 &&
                  std::holds_alternative<bool>(node.arguments[1].data),
              "it takes a tensor and a truth value in forward");
    } else if (node.op == ops::kFused || node.op == ops::kChunked) {
      require(node.body && node.body->graph.inputs.size() == read.size() &&
                  node.body->graph.outputs.size() == results && node.writes.empty(),
              "it needs a body with its operands and results");
      verify(node.body->graph);
    } else {
      require(node.op == ops::kPython || node.op == ops::kPythonBackward, "unknown op");
      index_argument(node);
      require(node.arguments.size() == 2 &&
                  std::holds_alternative<Argument::List>(node.arguments[1].data),
              "it takes a handle and a list");
    }
  }

  void check_output(const Output& output) const {
    const Value& value = graph_.values[output.value];
    require(value.producer == kNone || graph_.nodes[value.producer].phase == Phase::kForward,
            "output %", value.name, " is made in backward");
    require(value.kind == ValueKind::kTensor, "output %", value.name, " is not a tensor");
    if (output.updates == kNone) return;
    require(indexes(output.updates, graph_.inputs), "there is no input ", output.updates);
    // Recomputation would otherwise read the new contents.
    const ValueId input = graph_.inputs[output.updates].value;
    require(!read_directly_.contains(input), "updated input %", graph_.values[input].name,
            " may only be read by a snapshot");
  }

  const Graph& graph_;
  std::vector<bool> defined_;
  std::unordered_set<std::string> names_, declared_, known_;
  std::unordered_set<int> seeded_, differentiated_, read_directly_;
};

}  // namespace

void verify(const Graph& graph) {
  Verifier(graph).run();
}

}  // namespace lowtide
