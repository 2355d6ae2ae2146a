#include "core/actions/chunk/chunk_fusion.h"

#include <iterator>
#include <map>
#include <sstream>
#include <utility>

#include "core/actions/chunk/chunk_node.h"
#include "core/actions/fuse.h"
#include "core/actions/replay.h"

namespace lowtide {

void fuse_in_chunks(Graph& graph, std::span<const Record> records,
                    std::vector<SkippedRecord>& skipped) {
  const NodeIndex index(graph);
  std::map<NodeId, std::vector<Record>> inner;
  for (const Record& record : records) {
    const std::vector<NodeId> found = index.find(record, skipped);
    if (found.empty()) continue;
    if (graph.nodes[found[0]].op != ops::kChunked || !record.parameters.contains("nodes")) {
      skipped.push_back({record, "it names no nodes in a chunked one"});
      continue;
    }
    std::istringstream names(record.parameters.at("nodes"));
    inner[found[0]].push_back(
        {std::string(kFuseForward), {std::istream_iterator<std::string>(names), {}}});
  }
  for (const auto& [n, partitions] : inner) {
    Node& node = graph.nodes[n];
    Body body = *node.body;
    std::ranges::move(replay(body.graph, partitions), std::back_inserter(skipped));
    node.scratch = ChunkedNode::of(node).workspace(body.graph);
    node.body = std::make_shared<const Body>(std::move(body));
  }
}

}  // namespace lowtide
