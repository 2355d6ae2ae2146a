#include "recompute/fusion/chunk_bodies.h"

#include <string>
#include <utility>

#include "core/actions/chunk/chunk_fusion.h"
#include "core/actions/replay.h"
#include "recompute/fusion/fuser.h"

namespace lowtide {

std::vector<Record> fuse_chunk_bodies(Graph& graph) {
  std::vector<Record> records;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (graph.nodes[n].op != ops::kChunked) continue;
    Graph body = graph.nodes[n].body->graph;
    for (const Record& partition : fuse_without_checkpoints(body)) {
      std::string names;
      for (const std::string& name : partition.nodes) names += (names.empty() ? "" : " ") + name;
      records.push_back({std::string(kFuseInChunks), {node_name(graph, n)}, {{"nodes", names}}});
    }
  }
  replay(graph, records);
  return records;
}

}  // namespace lowtide
