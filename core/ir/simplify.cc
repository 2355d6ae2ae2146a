#include "core/ir/simplify.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/ir/dataflow.h"
#include "core/ops/op_traits.h"
#include "core/schedule/schedule.h"

namespace lowtide {
namespace {

std::vector<bool> live_nodes(const Graph& graph) {
  const std::vector<std::vector<std::string>> bound = bound_symbols(graph);
  std::vector<bool> live(graph.nodes.size());
  std::set<std::string> symbols;
  const auto need = [&](ValueId value) {
    if (!graph.is_input(value)) live[graph.values[value].producer] = true;
  };
  for (const Output& output : graph.outputs) need(output.value);
  for (std::size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    live[n] = live[n] || keeps_its_order(node) ||
              std::ranges::any_of(bound[n], [&](const auto& s) { return symbols.contains(s); });
    if (!live[n]) continue;
    std::ranges::for_each(operands(node), need);
    symbols.merge(used_symbols(graph, node));
  }
  return live;
}

}  // namespace

void remove_dead_nodes(Graph& graph) {
  const std::vector<bool> live = live_nodes(graph);
  std::vector<NodeId> new_node(graph.nodes.size(), kNone);
  std::vector<Node> nodes;
  for (std::size_t n = 0; n < live.size(); ++n) {
    if (!live[n]) continue;
    new_node[n] = static_cast<NodeId>(nodes.size());
    nodes.push_back(std::move(graph.nodes[n]));
  }

  std::vector<bool> is_input(graph.values.size());
  for (const Input& input : graph.inputs) is_input[input.value] = true;
  std::vector<ValueId> new_value(graph.values.size(), kNone);
  std::vector<Value> values;
  for (std::size_t v = 0; v < graph.values.size(); ++v) {
    Value& value = graph.values[v];
    if (value.producer == kNone ? !is_input[v] : !live[value.producer]) continue;
    if (value.producer != kNone) value.producer = new_node[value.producer];
    new_value[v] = static_cast<ValueId>(values.size());
    values.push_back(std::move(value));
  }

  const auto renumber = [&](ValueId& id) { id = id == kNone ? kNone : new_value[id]; };
  for (Value& value : values) renumber(value.root);
  for (Input& input : graph.inputs) renumber(input.value);
  for (Output& output : graph.outputs) renumber(output.value);
  for (Node& node : nodes) {
    for_each_leaf(node.arguments, [&](Argument& argument) {
      if (auto* value = std::get_if<ValueRef>(&argument.data)) renumber(value->id);
    });
    std::ranges::for_each(node.results, renumber);
    for (Write& write : node.writes) {
      renumber(write.target);
      renumber(write.result);
    }
  }
  graph.nodes = std::move(nodes);
  graph.values = std::move(values);
}

void mark_pointwise(Graph& graph) {
  for (Node& node : graph.nodes) {
    // In place, a product may take another kernel than eager's. So only a rewrite marks one.
    if (op_info(node.op).kind == OpClass::kHeavy) continue;
    node.pointwise = node.op == ops::kShare || !overwriting_overload(node.op).empty();
  }
}

}  // namespace lowtide
