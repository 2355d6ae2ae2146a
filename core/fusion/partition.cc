#include "core/fusion/partition.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <utility>

#include "core/ir/dataflow.h"

namespace lowtide::fusion {

Partition make_partition(const Graph& graph, const std::vector<NodeId>& members,
                         const Bindings& sizes, const std::function<bool(ValueId)>& escapes) {
  Partition partition;
  std::set<NodeId> nodes(members.begin(), members.end());
  for (const NodeId n : members) {
    for (ValueId value : operands(graph.nodes[n])) {
      if (!std::ranges::binary_search(members, graph.values[graph.root(value)].producer)) {
        if (std::ranges::count(partition.operands, value) == 0) partition.operands.push_back(value);
        continue;
      }
      while (value != graph.root(value)) {
        nodes.insert(graph.values[value].producer);
        value = operands(graph.nodes[graph.values[value].producer]).front();
      }
    }
    std::ranges::copy_if(defined_values(graph.nodes[n]), std::back_inserter(partition.results),
                         escapes);
  }
  partition.nodes.assign(nodes.begin(), nodes.end());
  std::ranges::reverse(partition.results);
  std::ranges::stable_sort(partition.results, std::greater<>(), [&](ValueId value) {
    return graph.values[value].bytes.evaluate_integer(sizes);
  });
  return partition;
}

Partition whole_body(const Graph& body) {
  Partition partition{.nodes = std::vector<NodeId>(body.nodes.size())};
  std::iota(partition.nodes.begin(), partition.nodes.end(), 0);
  for (const Input& input : body.inputs) partition.operands.push_back(input.value);
  for (const Output& output : body.outputs) partition.results.push_back(output.value);
  return partition;
}

Bindings generic_sizes(const Graph& graph) {
  static constexpr auto kPrimes = std::to_array<std::int64_t>({3, 5, 7, 11, 13, 17});
  const std::set<std::string> sizes = size_symbols(graph);
  Bindings bindings;
  std::size_t used = 0;
  for (const Symbol& symbol : graph.symbols) {
    const auto* hint = std::get_if<std::int64_t>(&symbol.hint);
    if (hint == nullptr || !sizes.contains(symbol.name)) {
      bindings[symbol.name] = symbol.hint;
    } else {
      const std::int64_t bounded = std::clamp<std::int64_t>(*hint, 2, std::int64_t{1} << 40);
      bindings[symbol.name] = bounded * kPrimes[used++ % kPrimes.size()];
    }
  }
  return bindings;
}

std::vector<int> gradient_classes(const Graph& graph) {
  std::vector<int> of_node(graph.nodes.size(), kNoGradient);
  std::vector<int> of_value(graph.values.size(), kNoGradient);
  int classes = kNoGradient;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    int& own = of_node[n];
    for (const ValueId value : operands(node)) {
      if (of_value[value] == kNoGradient || of_value[value] == own) continue;
      own = own == kNoGradient ? of_value[value] : kMixed;
    }
    // Only PyTorch's own ops are known to give every gradient that they gave at capture.
    const bool is_own = node.op.starts_with("aten.") || node.body;
    const bool branches = node.op == ops::kTangent || (own != kNoGradient && !is_own);
    const int shared = own == kMixed ? ++classes : own;
    for (const ValueId value : defined_values(node))
      of_value[value] = branches ? ++classes : shared;
  }
  return of_node;
}

}  // namespace lowtide::fusion
