#include "recompute/fusion/batch_norms.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/actions/native_batch_norm.h"
#include "core/fusion/decompose.h"
#include "core/ir/dataflow.h"
#include "core/providers/provider.h"

namespace lowtide {

std::vector<Record> find_fusable_batch_norms(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes, is_cudnn_batch_norm)) return {};
  const Dataflow flow(graph);
  const auto may_join = [&](NodeId n) {
    return graph.nodes[n].phase == Phase::kForward && fusion::has_rule(graph.nodes[n]);
  };
  std::vector<Record> records;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    if (is_cudnn_batch_norm(node) && compiles(node.provider) && node.results.front() != kNone &&
        std::ranges::any_of(flow.readers[node.results.front()], may_join)) {
      records.push_back({std::string(kNativeBatchNormAction), {node_name(graph, n)}});
    }
  }
  return records;
}

}  // namespace lowtide
