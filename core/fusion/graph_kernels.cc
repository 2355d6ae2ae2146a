#include "core/fusion/graph_kernels.h"

#include <algorithm>

#include "core/actions/chunk/chunk_node.h"

namespace lowtide::fusion {

void for_each_cuda_body(const Graph& graph, const Bindings& sizes,
                        const std::function<void(const Node&, const CallSizes&)>& visit) {
  for (const Node& node : graph.nodes) {
    if (node.op == ops::kChunked) {
      const ChunkedNode loop = ChunkedNode::of(node);
      if (loop.mode != ChunkedNode::Mode::kRun) continue;
      Bindings inside = sizes;
      inside[loop.symbol] = std::min(loop.chunk_rows, loop.rows.evaluate_integer(sizes));
      for_each_cuda_body(node.body->graph, inside, visit);
    }
    if (node.op != ops::kFused || !graph.values[node.results.front()].device.starts_with("cuda")) {
      continue;
    }
    const Graph& body = node.body->graph;
    CallSizes call{.symbols = sizes, .misaligned = std::vector<bool>(body.inputs.size())};
    for (const Input& input : body.inputs) {
      for (const Expr& stride : body.values[input.value].strides) {
        call.strides.push_back(stride.evaluate_integer(sizes));
      }
    }
    visit(node, call);
  }
}

}  // namespace lowtide::fusion
