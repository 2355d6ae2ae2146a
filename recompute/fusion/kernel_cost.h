#pragma once

#include <optional>
#include <vector>

#include "core/fusion/node_groups.h"

namespace lowtide::fusion {

// The time that the nodes take as one kernel, as the bytes that could be moved in it. Empty if they
// cannot be one. It is a model, and the same on every machine, so that partitions repeat.
std::optional<double> kernel_cost(const Graph& graph, const NodeGroups& groups,
                                  const std::vector<NodeId>& members);

// The same for one node in LibTorch.
double library_cost(const Graph& graph, const NodeGroups& groups, NodeId node);

}  // namespace lowtide::fusion
