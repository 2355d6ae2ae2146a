#include "recompute/chunking/kernel_regions.h"

#include <set>
#include <utility>

#include "core/actions/chunk/head_groups.h"

namespace lowtide {

std::vector<WideRegion> find_kernel_regions(const Graph& graph,
                                            const std::vector<WideRegion>& others) {
  std::set<NodeId> in_blocks;
  for (const WideRegion& region : others) {
    if (region.kind == WideRegion::Kind::kScores && region.refusal.empty())
      in_blocks.insert(region.nodes.front());
  }
  std::vector<WideRegion> regions;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    if (node.phase != Phase::kBackward || plain_attention(node) == nullptr) continue;
    const std::vector<Expr>& queries = graph.values[operands(node).front()].shape;
    if (queries.size() != 4) continue;
    const Context context{queries[2], queries[1] * queries[3]};
    if (!context.may_be_long()) continue;
    try {
      const HeadGroups groups(graph, n);
      // The last of these arguments holds the statistics that forward has saved.
      const ValueId saved =
          std::get<ValueRef>(node.arguments[groups.kernel->per_query.back()].data).id;
      if (in_blocks.contains(graph.values[graph.root(saved)].producer)) continue;
      regions.push_back({.kind = WideRegion::Kind::kKernel, .nodes = {n}, .context = context});
    } catch (const Unchunkable&) {
      continue;
    }
  }
  return regions;
}

}  // namespace lowtide
