#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "core/actions/chunk/query_axis.h"
#include "core/ir/dataflow.h"
#include "core/ir/graph.h"

namespace lowtide {

struct AttentionSizes {
  Expr queries, keys, width;
};

// Set for a batched product of the forward pass, and for a fused kernel with a mask.
std::optional<AttentionSizes> attention_sizes(const Graph& graph, NodeId seed);

// The nodes of both passes that touch attention's scores, or its mask if the kernel is fused. They
// can run on a block of queries at a time.
class QueryRegion {
 public:
  // Throws Unchunkable if they cannot.
  QueryRegion(const Graph& graph, const Dataflow& flow, NodeId seed);

  // How a block of the value is computed inside the loop. Nothing if it comes from outside. Masks
  // are computed again there, though the region does not own their nodes.
  [[nodiscard]] std::optional<AxisUse> inner_use(ValueId value, RowAxis axis) const;
  [[nodiscard]] std::vector<NodeId> nodes() const;
  [[nodiscard]] RowAxis axis_of_result(ValueId root) const { return axes_.at(root); }

  AttentionSizes sizes;
  std::map<NodeId, AxisUse> uses;
  std::vector<ValueId> pairwise;  // Its storages that have an element for each query and key.
  std::vector<ValueId> forward_results, backward_results;

 private:
  [[nodiscard]] bool is_pairwise(ValueId value, RowAxis axis) const;
  [[nodiscard]] std::optional<RowAxis> known_axis(ValueId value) const;
  [[nodiscard]] std::optional<AxisUse> use_giving(ValueId value, RowAxis axis) const;
  void add(NodeId node, const AxisUse& use);
  void add_reader(NodeId node);
  void add_maker(ValueId value, RowAxis axis);
  void check(NodeId node, const AxisUse& use, std::set<ValueId>& entering) const;
  void find_results();

  const Graph* graph_;
  const Dataflow* flow_;
  std::map<ValueId, RowAxis> axes_;  // Of the storages that it makes.
  std::set<NodeId> waiting_;
};

}  // namespace lowtide
