#include "core/fusion/node_groups.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "core/fusion/decompose.h"
#include "core/providers/provider.h"
#include "core/schedule/schedule.h"

namespace lowtide::fusion {

NodeGroups::NodeGroups(const Graph& graph)
    : graph_(graph),
      flow_(graph),
      sizes_(generic_sizes(graph)),
      classes_(gradient_classes(graph)),
      successors_(graph.nodes.size()),
      is_grouped_(graph.nodes.size()) {
  NodeId last_ordered = kNone;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    leader_.push_back(n);
    members_.push_back({n});
    for (const ValueId storage : flow_.reads[n]) {
      if (!graph.is_input(storage)) successors_[graph.values[storage].producer].push_back(n);
    }
    for (const NodeId binder : flow_.after[n]) successors_[binder].push_back(n);
    if (!keeps_its_order(graph.nodes[n])) continue;
    if (last_ordered != kNone) successors_[last_ordered].push_back(n);
    last_ordered = n;
  }
}

bool NodeGroups::may_fuse(NodeId node) const {
  const Node& described = graph_.nodes[node];
  return !graph_.is_view(node) && has_rule(described) && compiles(described.provider) &&
         classes_[node] != kMixed;
}

bool NodeGroups::escapes(ValueId storage, const std::vector<NodeId>& members) const {
  return flow_.returned[storage] || std::ranges::any_of(flow_.readers[storage], [&](NodeId reader) {
           return !std::ranges::binary_search(members, reader);
         });
}

bool NodeGroups::may_merge(const std::vector<NodeId>& nodes) const {
  if (nodes.back() - nodes.front() > kMaxSpan) return false;
  const Node& last = graph_.nodes[nodes.back()];
  int shared = kNoGradient;
  for (const NodeId n : nodes) shared = std::max(shared, classes_[n]);
  for (const NodeId n : nodes) {
    if (graph_.nodes[n].phase != last.phase || graph_.nodes[n].provider != last.provider) {
      return false;
    }
    if (classes_[n] == shared) continue;
    const auto is_needed = [&](ValueId storage) { return escapes(storage, nodes); };
    if (classes_[n] != kNoGradient || std::ranges::any_of(flow_.writes[n], is_needed)) return false;
  }
  return !leads_back(nodes);
}

bool NodeGroups::leads_back(const std::vector<NodeId>& nodes) const {
  // A path can come back from a later node only through a group that also has an earlier one.
  NodeId horizon = nodes.back();
  for (NodeId n = std::max(horizon - kMaxSpan, 0); n <= horizon; ++n) {
    horizon = std::max(horizon, group_of(n).back());
  }
  const auto is_inside = [&](NodeId n) { return std::ranges::binary_search(nodes, n); };
  std::unordered_set<NodeId> seen;
  std::vector<NodeId> pending;
  const auto visit = [&](NodeId n) {
    if (n <= horizon && seen.insert(leader_[n]).second) pending.push_back(n);
  };
  for (const NodeId n : nodes) {
    for (const NodeId next : successors_[n]) {
      if (!is_inside(next)) visit(next);
    }
  }
  while (!pending.empty()) {
    const std::vector<NodeId>& group = group_of(pending.back());
    pending.pop_back();
    for (const NodeId member : group) {
      if (std::ranges::any_of(successors_[member], is_inside)) return true;
      std::ranges::for_each(successors_[member], visit);
    }
  }
  return false;
}

void NodeGroups::merge(const std::vector<NodeId>& nodes) {
  for (const NodeId n : nodes) {
    leader_[n] = nodes.back();
    is_grouped_[n] = true;
  }
  members_[nodes.back()] = nodes;
}

Partition NodeGroups::partition(const std::vector<NodeId>& members) const {
  const Phase phase = graph_.nodes[members.back()].phase;
  return make_partition(graph_, members, sizes_, [&](ValueId storage) {
    return graph_.nodes[graph_.values[storage].producer].phase == phase &&
           escapes(storage, members);
  });
}

}  // namespace lowtide::fusion
