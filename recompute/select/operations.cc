#include "recompute/select/operations.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace lowtide {
namespace {

bool has_string_argument(const Node& node, std::string_view text) {
  return std::ranges::any_of(node.arguments, [&](const Argument& argument) {
    const auto* string = std::get_if<std::string>(&argument.data);
    return string != nullptr && *string == text;
  });
}

class OperationFinder {
 public:
  OperationFinder(const Graph& graph, const Dataflow& flow)
      : graph_(graph), flow_(flow), names_(graph.nodes.size()), taken_(graph.nodes.size()) {
    for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
      taken_[n] = graph.nodes[n].phase != Phase::kForward || graph.is_view(n);
      if (!taken_[n]) names_[n] = ort_name(graph.nodes[n].op);
    }
  }

  // Goes from the last node to the first, so that a pattern's root comes before what it contains.
  std::vector<Operation> run() {
    std::vector<Operation> operations;
    for (auto n = static_cast<NodeId>(graph_.nodes.size()) - 1; n >= 0; --n) {
      if (taken_[n]) continue;
      std::optional<Operation> fused = fuse(n);
      Operation& operation = operations.emplace_back(fused ? std::move(*fused) : single(n));
      claim_nodes(operation);
      describe(operation);
    }
    std::ranges::reverse(operations);
    return operations;
  }

 private:
  [[nodiscard]] NodeId producer(ValueId storage) const { return graph_.values[storage].producer; }

  // The node that makes `storage`, if `reader` is the only forward node to use any of its results.
  [[nodiscard]] NodeId private_producer(ValueId storage, NodeId reader) const {
    const NodeId n = producer(storage);
    if (n == kNone || taken_[n] || flow_.writes[n].size() != 1) return kNone;
    const bool shared = std::ranges::any_of(flow_.readers[storage], [&](NodeId other) {
      return other != reader && graph_.nodes[other].phase == Phase::kForward;
    });
    return shared ? kNone : n;
  }

  // Appends the nodes that `pattern` covers at `n`, or leaves `nodes` as it was.
  bool match(const OpPattern& pattern, NodeId n, std::vector<NodeId>& nodes) const {
    if (n == kNone || names_[n].name != pattern.name || std::ranges::count(nodes, n) != 0) {
      return false;
    }
    const std::size_t before = nodes.size();
    nodes.push_back(n);
    const bool matched = std::ranges::all_of(pattern.arguments, [&](const OpPattern& argument) {
      return std::ranges::any_of(flow_.reads[n], [&](ValueId storage) {
        return match(argument, private_producer(storage, n), nodes);
      });
    });
    if (!matched) nodes.resize(before);
    return matched;
  }

  [[nodiscard]] std::optional<Operation> fuse(NodeId root) const {
    std::vector<NodeId> nodes;
    for (const Fusion& fusion : fusions()) {
      if (match(fusion.pattern, root, nodes)) {
        return Operation{.name = std::string(fusion.name), .kind = OpClass::kLight, .nodes = nodes};
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Operation single(NodeId n) const {
    const Node& node = graph_.nodes[n];
    Operation operation{.name = names_[n].name, .kind = names_[n].kind, .nodes = {n}};
    if (operation.kind == OpClass::kUnknown && node.pointwise) operation.kind = OpClass::kLight;
    if (operation.name == names::kGelu && has_string_argument(node, "tanh")) {
      operation.name = names::kFastGelu;
    }
    return operation;
  }

  // Takes the operation's nodes, along with the empty tensors that they fill.
  void claim_nodes(Operation& operation) {
    for (std::size_t i = 0; i < operation.nodes.size(); ++i) {
      const NodeId n = operation.nodes[i];
      taken_[n] = true;
      for (const ValueId storage : flow_.reads[n]) {
        const NodeId source = producer(storage);
        if (source != kNone && names_[source].kind == OpClass::kAllocation &&
            private_producer(storage, n) == source) {
          operation.nodes.push_back(source);
        }
      }
    }
    std::ranges::sort(operation.nodes);
  }

  [[nodiscard]] bool is_parameter(ValueId storage) const {
    return graph_.is_input(storage) && std::ranges::any_of(graph_.inputs, [&](const Input& input) {
             return input.value == storage && input.kind == InputKind::kParameter;
           });
  }

  // The node that makes the first tensor that `n` reads, looking through one cast.
  [[nodiscard]] NodeId source_of(NodeId n) const {
    const auto first = [&](NodeId reader) {
      return flow_.reads[reader].empty() ? kNone : producer(flow_.reads[reader].front());
    };
    const NodeId source = first(n);
    return source != kNone && names_[source].name == names::kCast ? first(source) : source;
  }

  // A linear layer on a strided input runs as a product and a separate Add.
  [[nodiscard]] bool adds_bias(NodeId n) const {
    if (n == kNone) return false;
    if (names_[n].name != names::kAdd) return names_[n].name == names::kGemm;
    const NodeId product = source_of(n);
    const int call = graph_.nodes[n].call;
    return (product != kNone && call != kNone && graph_.nodes[product].call == call) ||
           std::ranges::any_of(flow_.reads[n], [&](ValueId v) { return is_parameter(v); });
  }

  void describe(Operation& operation) const {
    const std::vector<std::string_view> parts = parts_of(operation.name);
    if (parts.empty()) return;
    operation.part = parts.back();
    if (operation.name == names::kGemm) operation.extras.push_back(names::kAdd);
    if (operation.name == names::kFastGelu) operation.extras.push_back(names::kApproximate);
    if (operation.part == names::kGelu && adds_bias(source_of(operation.nodes.front()))) {
      operation.extras.push_back(names::kBias);
      if (operation.name == names::kGelu) operation.name = names::kBiasGelu;
    }
  }

  const Graph& graph_;
  const Dataflow& flow_;
  std::vector<OpName> names_;  // By node.
  std::vector<bool> taken_;    // By node: it is in an operation, or belongs in none.
};

}  // namespace

std::vector<Operation> find_operations(const Graph& graph, const Dataflow& flow) {
  return OperationFinder(graph, flow).run();
}

}  // namespace lowtide
