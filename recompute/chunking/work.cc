#include "recompute/chunking/work.h"

#include <algorithm>
#include <utility>

#include "core/actions/chunk/chunk_node.h"

namespace lowtide {

Work chunked_work(const Node& node, const Bindings& sizes) {
  const ChunkedNode loop = ChunkedNode::of(node);
  Work total;
  if (loop.mode != ChunkedNode::Mode::kRun) return total;
  const Graph& body = node.body->graph;
  const double chunks =
      as_double(loop.rows.evaluate(sizes)) / std::max(1.0, as_double(sizes.at(loop.symbol)));
  for (NodeId n = 0; std::cmp_less(n, body.nodes.size()); ++n) {
    const Work work = work_of(body, n, sizes);
    total.flops += chunks * work.flops;
    total.bytes += chunks * work.bytes;
  }
  return total;
}

}  // namespace lowtide
