#include "recompute/chunking/forward_stretches.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <span>
#include <unordered_map>
#include <utility>

#include "core/actions/chunk/chunk_ops.h"
#include "recompute/chunking/row_sweep.h"

namespace lowtide {
namespace {

struct RowNode {
  NodeId id = kNone;
  std::vector<ValueId> storages;  // Those with the rows that it reads or makes.
};

using RowNodes = std::vector<RowNode>;

// Each can be one loop. The next starts at the first row-wise node that has to wait for it.
std::vector<RowNodes> row_wise_runs(const Graph& graph, const Dataflow& flow, const Expr& rows,
                                    const std::vector<bool>& is_taken) {
  const RowSweep fresh(graph, flow, rows);
  RowSweep sweep = fresh;
  std::vector<RowNodes> runs(1);
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (graph.nodes[n].phase != Phase::kForward) break;
    const bool waits = sweep.waits(n);
    const std::optional<RowUse> use = is_taken[n] ? std::nullopt : (waits ? fresh : sweep).use(n);
    if (!use) {
      sweep.leave(n);
      continue;
    }
    if (waits) {
      sweep = fresh;
      runs.emplace_back();
    }
    sweep.take(n, *use);
    RowNode& added = runs.back().emplace_back(RowNode{n, flow.writes[n]});
    const std::vector<ValueId> read = operands(graph.nodes[n]);
    for (std::size_t i = 0; i < read.size(); ++i) {
      if (use->operands[i] != kShared) added.storages.push_back(graph.root(read[i]));
    }
  }
  return runs;
}

std::vector<RowNodes> connected_parts(RowNodes run) {
  std::vector<std::size_t> parent(run.size());
  std::iota(parent.begin(), parent.end(), 0);
  const auto leader = [&](std::size_t i) {
    while (parent[i] != i) i = parent[i] = parent[parent[i]];
    return i;
  };
  std::unordered_map<ValueId, std::size_t> first_user;
  for (std::size_t i = 0; i < run.size(); ++i) {
    for (const ValueId root : run[i].storages) {
      const std::size_t other = leader(first_user.try_emplace(root, i).first->second);
      parent[leader(i)] = other;
    }
  }
  std::map<std::size_t, RowNodes> by_leader;
  for (std::size_t i = 0; i < run.size(); ++i) by_leader[leader(i)].push_back(std::move(run[i]));
  std::vector<RowNodes> parts;
  parts.reserve(by_leader.size());
  for (auto& [first, part] : by_leader) parts.push_back(std::move(part));
  return parts;
}

// How many of the nodes form the first stretch. Of the places between two products where one tensor
// is all that is still needed, it ends at the last one with the fewest bytes.
std::size_t first_stretch(const Graph& graph, const Dataflow& flow, std::span<const RowNode> nodes,
                          const std::vector<bool>& is_wide, const Bindings& sizes) {
  std::set<ValueId> needed;
  bool has_product = false;
  std::size_t count = 0;
  Bytes fewest = 0;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const NodeId n = nodes[i].id;
    if (is_matrix_product(graph.nodes[n])) {
      if (count > 0) return count;
      has_product = true;
    }
    for (const ValueId root : nodes[i].storages) {
      const bool is_read_later = std::ranges::any_of(flow.readers[root], [&](NodeId reader) {
        return reader > n && graph.nodes[reader].phase == Phase::kForward;
      });
      if (is_read_later) {
        needed.insert(root);
      } else {
        needed.erase(root);
      }
    }
    if (!has_product || needed.size() != 1 || is_wide[*needed.begin()]) continue;
    const Bytes bytes = graph.values[*needed.begin()].bytes.evaluate_integer(sizes);
    if (count > 0 && bytes > fewest) continue;
    count = i + 1;
    fewest = bytes;
  }
  return nodes.size();
}

}  // namespace

std::vector<std::vector<NodeId>> forward_stretches(const Graph& graph, const Dataflow& flow,
                                                   const Expr& rows, const StretchLimits& limits) {
  const Bindings sizes = complete_bindings(graph);
  std::vector<std::vector<NodeId>> stretches;
  for (RowNodes& run : row_wise_runs(graph, flow, rows, limits.is_taken)) {
    for (const RowNodes& part : connected_parts(std::move(run))) {
      for (std::span<const RowNode> rest = part; !rest.empty();) {
        const std::size_t count = first_stretch(graph, flow, rest, limits.is_wide, sizes);
        std::vector<NodeId> nodes;
        std::ranges::transform(rest.first(count), std::back_inserter(nodes), &RowNode::id);
        rest = rest.subspan(count);
        if (std::ranges::any_of(nodes, [&](NodeId n) { return is_matrix_product(graph.nodes[n]); }))
          stretches.push_back(std::move(nodes));
      }
    }
  }
  return stretches;
}

}  // namespace lowtide
