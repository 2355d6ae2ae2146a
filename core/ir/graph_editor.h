#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide {

// Changes a graph. Ids stay valid until finish(), though references into its vectors do not.
// To replace a node, erase it and add another that has the same values as its results.
class GraphEditor {
 public:
  explicit GraphEditor(Graph& graph);

  // Makes the name unique. A `root` of kNone stands for the new value itself.
  ValueId add_value(Value value);
  // A contiguous tensor with a storage of its own.
  ValueId add_tensor(std::string name, std::string dtype, std::string device,
                     std::vector<Expr> shape);
  // The node goes after `anchor` and what was added there before, or as soon after as its operands
  // allow. It takes the anchor's phase, scope, origin, location, annotation and provider.
  NodeId add_node(Node node, NodeId anchor);
  void erase(NodeId node) { erased_[node] = true; }

  // Puts the nodes in order and removes the dead ones. Throws GraphError if they form a cycle.
  void finish();

 private:
  [[nodiscard]] std::vector<NodeId> ordered_nodes() const;

  Graph& graph_;
  std::unordered_set<std::string> names_;
  std::vector<NodeId> anchors_;  // By node; always one of the original nodes.
  std::vector<bool> erased_;
};

// By node: those that must run before it, for their results or sizes, or to keep their order.
std::vector<std::vector<NodeId>> predecessors(const Graph& graph);

}  // namespace lowtide
