#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/fusion/node_groups.h"
#include "core/fusion/partition_keys.h"

namespace lowtide::fusion {

// Lowers each distinct partition once. The graph and the groups must outlive this.
class KernelCosts {
 public:
  KernelCosts(const Graph& graph, const NodeGroups& groups)
      : graph_(graph), groups_(groups), keys_(graph) {}

  // The time that the nodes take as one kernel, as the bytes that could be moved in it. Empty if
  // they cannot be one. It is a model, and the same on every machine, so that partitions repeat.
  std::optional<double> of(const std::vector<NodeId>& members);

 private:
  const Graph& graph_;
  const NodeGroups& groups_;
  PartitionKeys keys_;
  std::unordered_map<std::string, std::optional<double>> known_;
};

// The same for one node in LibTorch.
double library_cost(const Graph& graph, const NodeGroups& groups, NodeId node);

}  // namespace lowtide::fusion
