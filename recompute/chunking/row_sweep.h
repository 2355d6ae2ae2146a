#pragma once

#include <optional>
#include <unordered_set>
#include <vector>

#include "core/actions/chunk/chunk_rows.h"
#include "core/ir/dataflow.h"

namespace lowtide {

// Meets a graph's nodes in their order, and gathers those that one loop over rows can run.
class RowSweep {
 public:
  RowSweep(const Graph& graph, const Dataflow& flow, Expr rows);

  // Nothing unless the node treats the rows independently, and needs nothing that waits for the
  // loop.
  [[nodiscard]] std::optional<RowUse> use(NodeId node) const;
  // It reads a value that is whole only after the loop of its own pass has ended.
  [[nodiscard]] bool waits(NodeId node) const;

  void take(NodeId node, const RowUse& use);
  void leave(NodeId node);

 private:
  const Graph* graph_;
  const Dataflow* flow_;
  Expr rows_;
  std::vector<bool> inside_;  // By storage, as the next one.
  std::unordered_set<ValueId> late_;
};

}  // namespace lowtide
