#include "recompute/chunking/score_regions.h"

#include <algorithm>
#include <utility>

#include "core/actions/chunk/query_region.h"

namespace lowtide {

std::vector<WideRegion> find_score_regions(const Graph& graph, const Dataflow& flow) {
  std::vector<WideRegion> regions;
  std::set<NodeId> seen;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const std::optional<AttentionSizes> sizes = attention_sizes(graph, n);
    if (!sizes || seen.contains(n)) continue;
    // A size that is a symbol may become large enough later.
    const std::optional<std::int64_t> keys = sizes->keys.as_integer();
    if (keys && *keys < kKeysPerWidth * sizes->width.as_integer().value_or(*keys)) continue;
    WideRegion region{.kind = WideRegion::Kind::kScores, .nodes = {n}};
    try {
      const QueryRegion found(graph, flow, n);
      if (std::ranges::any_of(found.uses,
                              [&](const auto& use) { return seen.contains(use.first); }))
        continue;
      for (const auto& [member, use] : found.uses) seen.insert(member);
      region.wide = found.pairwise;
    } catch (const Unchunkable& error) {
      region.wide = {graph.nodes[n].results.front()};
      region.refusal = error.what();
    }
    // A mask that the caller gives is there anyway.
    if (!region.wide.empty() && !graph.is_input(region.wide.front()))
      regions.push_back(std::move(region));
  }
  return regions;
}

}  // namespace lowtide
