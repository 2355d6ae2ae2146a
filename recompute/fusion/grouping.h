#pragma once

#include <vector>

#include "core/ir/graph.h"

namespace lowtide::fusion {

using Group = std::vector<NodeId>;  // In order.

// These give the groups in the order of their last nodes, with each fusable node in one. Groups are
// merged wherever that is legal and the cost model says that it is faster.

// Of the nodes of one phase. A group may have several results, and takes in nodes that only share
// an operand with it.
std::vector<Group> group_freely(const Graph& graph, Phase phase);

// No large tensor is both used inside a group and stored by it, so each group is the least that
// must run to rebuild its result, and the planner loses no checkpoint. `repeated` is by node, and
// nodes that differ in it stay apart. Without `stashing`, it is as if backward read nothing.
std::vector<Group> group_forward(const Graph& graph, const std::vector<bool>& repeated,
                                 bool stashing);

}  // namespace lowtide::fusion
