#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/actions/chunk/chunk_rows.h"
#include "core/ir/dataflow.h"
#include "core/ir/graph.h"

namespace lowtide {

// Nodes of both passes that can run a chunk of rows at a time, and what leaves them.
struct ChunkRegion {
  // The backward nodes that lead from a scalar loss to the region. With them, and a gradient of
  // one, the region's backward can run in the forward pass.
  struct Lead {
    NodeId tangent = kNone;
    std::vector<NodeId> nodes;  // In order, with their views.
  };

  // `nodes` has no views, and starts with a matrix product of the forward pass, whose rows are the
  // region's. Throws Unchunkable if they are no region.
  ChunkRegion(const Graph& graph, const Dataflow& flow, const std::vector<NodeId>& nodes);

  // Whether the region makes this storage. The total weight of a loss is made outside it.
  [[nodiscard]] bool makes(ValueId root) const { return made[root]; }

  NodeId seed;
  RowRules rules;
  std::map<NodeId, RowUse> uses;
  std::vector<bool> made;                 // By value.
  std::vector<ValueId> forward_results;   // Storages that are kept whole.
  std::vector<ValueId> backward_results;  // The same, as far as the graph's own gradients reach.
  int lazy_output = kNone;
  NodeId lazy_tangent = kNone;
  std::vector<ValueId> pulled;  // The storages that leave it and that `lazy_tangent` reaches.
  // An nll_loss whose ignored rows add nothing to the backward results, or kNone.
  NodeId masking_loss = kNone;
  bool masks_forward = false;  // Nor to the forward results.
  bool has_groups = false;     // One of its products multiplies groups of rows.
  std::optional<Lead> lead;    // Set if running backward early is safe.

 private:
  void find_uses(const Graph& graph, const std::vector<NodeId>& nodes);
  void find_lazy_output(const Graph& graph);
  void find_forward_results(const Graph& graph, const Dataflow& flow);
  void find_backward_results(const Graph& graph, const Dataflow& flow);
  void find_masking_loss(const Graph& graph);
  void find_lead(const Graph& graph, const Dataflow& flow);
  [[nodiscard]] bool escapes(const Dataflow& flow, ValueId root) const;
  [[nodiscard]] bool reads_backward(const Graph& graph, NodeId node) const;

  std::vector<std::pair<NodeId, ValueId>> entries_;  // Each read of a gradient from outside.
};

// What a chunked node takes for a value from outside. The body transposes rows itself, and makes
// the views of a weight, so that its operand is the weight itself.
ValueId operand_for(const Graph& graph, ValueId value, RowAxis axis);

// The other nodes that have to run after one of `nodes` and before another of the same pass.
std::vector<NodeId> nodes_between(const Graph& graph, const Dataflow& flow,
                                  const std::vector<NodeId>& nodes);

}  // namespace lowtide
