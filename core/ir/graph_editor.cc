#include "core/ir/graph_editor.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "core/ir/dataflow.h"
#include "core/ir/simplify.h"
#include "core/schedule/schedule.h"

namespace lowtide {
namespace {

void keep_nodes(Graph& graph, const std::vector<NodeId>& order) {
  std::vector<Node> nodes;
  nodes.reserve(order.size());
  for (const NodeId n : order) {
    for (const ValueId value : defined_values(graph.nodes[n])) {
      graph.values[value].producer = static_cast<NodeId>(nodes.size());
    }
    nodes.push_back(std::move(graph.nodes[n]));
  }
  graph.nodes = std::move(nodes);
}

// As near to the present order as the dependencies allow.
std::vector<NodeId> topological_order(const Graph& graph) {
  const std::vector<std::vector<NodeId>> before = predecessors(graph);
  std::vector<std::vector<NodeId>> after(before.size());
  std::vector<std::size_t> waiting(before.size());
  std::priority_queue<NodeId, std::vector<NodeId>, std::greater<>> ready;
  for (NodeId n = 0; std::cmp_less(n, before.size()); ++n) {
    for (const NodeId earlier : before[n]) after[earlier].push_back(n);
    waiting[n] = before[n].size();
    if (waiting[n] == 0) ready.push(n);
  }
  std::vector<NodeId> order;
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const NodeId later : after[order.back()]) {
      if (--waiting[later] == 0) ready.push(later);
    }
  }
  if (order.size() != before.size()) throw GraphError("the nodes form a cycle");
  return order;
}

}  // namespace

GraphEditor::GraphEditor(Graph& graph)
    : graph_(graph), anchors_(graph.nodes.size()), erased_(graph.nodes.size()) {
  std::iota(anchors_.begin(), anchors_.end(), 0);
  for (const Value& value : graph.values) names_.insert(value.name);
}

ValueId GraphEditor::add_value(Value value) {
  const std::string stem = value.name;
  for (int i = 1; !names_.insert(value.name).second; ++i) value.name = concat(stem, '_', i);
  const auto id = static_cast<ValueId>(graph_.values.size());
  if (value.root == kNone) value.root = id;
  graph_.values.push_back(std::move(value));
  return id;
}

ValueId GraphEditor::add_tensor(std::string name, std::string dtype, std::string device,
                                std::vector<Expr> shape) {
  Value value{.name = std::move(name), .dtype = std::move(dtype), .device = std::move(device)};
  value.strides = contiguous_strides(shape);
  value.bytes = product(shape) * element_bytes(value.dtype);
  value.shape = std::move(shape);
  return add_value(std::move(value));
}

NodeId GraphEditor::add_node(Node node, NodeId anchor) {
  const Node& model = graph_.nodes[anchor];
  node.phase = model.phase;
  node.scope = model.scope;
  node.origin = model.origin;
  node.call = model.call;
  node.location = model.location;
  node.annotation = model.annotation;
  node.provider = model.provider;
  const auto id = static_cast<NodeId>(graph_.nodes.size());
  for (const ValueId value : defined_values(node)) graph_.values[value].producer = id;
  graph_.nodes.push_back(std::move(node));
  anchors_.push_back(NodeId{anchors_[anchor]});
  erased_.push_back(false);
  return id;
}

std::vector<NodeId> GraphEditor::ordered_nodes() const {
  std::vector<NodeId> order;
  for (NodeId n = 0; std::cmp_less(n, erased_.size()); ++n) {
    if (!erased_[n]) order.push_back(n);
  }
  std::ranges::stable_sort(order, {},
                           [&](NodeId n) { return std::pair(graph_.nodes[n].phase, anchors_[n]); });
  return order;
}

void GraphEditor::finish() {
  for (Value& value : graph_.values) value.producer = kNone;
  keep_nodes(graph_, ordered_nodes());
  keep_nodes(graph_, topological_order(graph_));
  remove_dead_nodes(graph_);
}

std::vector<std::vector<NodeId>> predecessors(const Graph& graph) {
  const std::vector<std::vector<std::string>> bound = bound_symbols(graph);
  std::unordered_map<std::string, NodeId> binders;
  std::vector<std::vector<NodeId>> before(graph.nodes.size());
  NodeId last_ordered = kNone;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    for (const ValueId value : operands(node)) {
      if (!graph.is_input(value)) before[n].push_back(graph.values[value].producer);
    }
    if (!binders.empty()) {
      for (const std::string& name : used_symbols(graph, node)) {
        if (const auto at = binders.find(name); at != binders.end())
          before[n].push_back(at->second);
      }
    }
    for (const std::string& name : bound[n]) binders.emplace(name, n);
    if (!keeps_its_order(node)) continue;
    if (last_ordered != kNone) before[n].push_back(last_ordered);
    last_ordered = n;
  }
  return before;
}

}  // namespace lowtide
