#include "recompute/fusion/fuser.h"

#include <unordered_set>
#include <utility>

#include "core/actions/fuse.h"
#include "core/actions/replay.h"
#include "core/error.h"
#include "recompute/fusion/grouping.h"
#include "recompute/fusion/inlining.h"

namespace lowtide {
namespace {

// A node alone stays with LibTorch.
void commit(Graph& graph, std::string_view action, const std::vector<fusion::Group>& groups,
            std::vector<Record>& records) {
  const std::size_t first = records.size();
  for (const fusion::Group& group : groups) {
    if (group.size() < 2) continue;
    Record& record = records.emplace_back(Record{.action = std::string(action)});
    for (const NodeId n : group) record.nodes.push_back(node_name(graph, n));
  }
  for (const SkippedRecord& skipped : replay(graph, std::span(records).subspan(first))) {
    std::erase(records, skipped.record);
  }
}

}  // namespace

std::vector<Record> fuse(Graph& graph, const FusionLimits& limits) {
  std::unordered_set<std::string> repeated_names;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (limits.repeated[n]) repeated_names.insert(node_name(graph, n));
  }

  std::vector<Record> records;
  std::vector<fusion::Group> backward = fusion::group_freely(graph, Phase::kBackward);
  if (!backward.empty()) {
    const std::vector<bool> alike(graph.nodes.size());
    fusion::inline_recomputation(graph, fusion::group_forward(graph, alike, /*stashing=*/false),
                                 limits.recomputable, backward);
    commit(graph, kFuseBackward, backward, records);
  }

  std::vector<bool> repeated;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    repeated.push_back(repeated_names.contains(node_name(graph, n)));
  }
  commit(graph, kFuseForward, fusion::group_forward(graph, repeated, /*stashing=*/true), records);
  return records;
}

std::vector<Record> fuse_without_checkpoints(Graph& graph) {
  std::vector<Record> records;
  commit(graph, kFuseForward, fusion::group_freely(graph, Phase::kForward), records);
  return records;
}

}  // namespace lowtide
