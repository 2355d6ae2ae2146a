#pragma once

#include <vector>

#include "core/fusion/partition.h"
#include "core/ir/dataflow.h"

namespace lowtide::fusion {

// Disjoint groups of a graph's nodes, each of which can run at one time. Every node that is not a
// view starts in a group of its own. The graph must outlive this.
class NodeGroups {
 public:
  // The members of a group lie within this many nodes, which bounds how long it delays any of them.
  static constexpr NodeId kMaxSpan = 400;

  explicit NodeGroups(const Graph& graph);

  [[nodiscard]] const Dataflow& flow() const { return flow_; }
  [[nodiscard]] const Bindings& sizes() const { return sizes_; }
  // In order.
  [[nodiscard]] const std::vector<NodeId>& group_of(NodeId node) const {
    return members_[leader_[node]];
  }
  [[nodiscard]] bool is_grouped(NodeId node) const { return is_grouped_[node]; }

  // The fuser has a rule for it, and its provider compiles.
  [[nodiscard]] bool may_fuse(NodeId node) const;
  // `nodes` are whole groups, in order. No path leads out of them and back, and a backward pass
  // runs either all of them or none.
  [[nodiscard]] bool may_merge(const std::vector<NodeId>& nodes) const;
  void merge(const std::vector<NodeId>& nodes);

  // Members of an earlier phase than the last one are recomputed, and give no results.
  [[nodiscard]] Partition partition(const std::vector<NodeId>& members) const;

 private:
  [[nodiscard]] bool escapes(ValueId storage, const std::vector<NodeId>& members) const;
  [[nodiscard]] bool leads_back(const std::vector<NodeId>& nodes) const;

  const Graph& graph_;
  Dataflow flow_;
  Bindings sizes_;
  std::vector<int> classes_;
  std::vector<std::vector<NodeId>> successors_;
  std::vector<NodeId> leader_;
  std::vector<std::vector<NodeId>> members_;  // By leader.
  std::vector<bool> is_grouped_;
};

}  // namespace lowtide::fusion
