#include "orttraining/executor/executable.h"

#include <algorithm>
#include <utility>

#include "core/ir/dataflow.h"
#include "core/ops/op_traits.h"
#include "core/schedule/simulate.h"
#include "orttraining/executor/aten_kernel.h"
#include "orttraining/kernels/chunked_kernel.h"
#include "orttraining/kernels/cpu_product.h"
#include "orttraining/kernels/fused_kernel.h"
#include "orttraining/kernels/guarded_attention.h"
#include "orttraining/kernels/pointwise_convolution.h"

namespace lowtide {
namespace {

Executable::Kind kind_of(const std::string& op) {
  using enum Executable::Kind;
  if (op == ops::kTangent) return kTangent;
  if (op == ops::kShare) return kShare;
  if (op == ops::kGradient) return kGradient;
  if (op == ops::kSnapshot) return kSnapshot;
  if (op == ops::kExpect) return kExpect;
  if (op == ops::kPython) return kPython;
  if (op == ops::kPythonBackward) return kPythonBackward;
  return kKernel;
}

std::unique_ptr<const Kernel> make_kernel(const Graph& graph, const Node& node,
                                          const std::shared_ptr<const DiskCache>& cache,
                                          bool exact) {
  for (const auto make : {make_cpu_product, make_pointwise_convolution}) {
    if (auto kernel = exact ? nullptr : make(graph, node)) return kernel;
  }
  if (node.op == ops::kFused) return make_fused_kernel(node, cache);
  if (node.op == ops::kChunked) return std::make_unique<ChunkedKernel>(node, cache);
  if (!node.formula.empty()) return make_guarded_attention(node);
  return std::make_unique<AtenKernel>(node);
}

bool is_plain_sum(const Graph& graph, const Node& node) {
  if (node.op != "aten.add.Tensor" || node.arguments.size() != 3) return false;
  const std::vector<ValueId> terms = operands(node);
  const auto* alpha = std::get_if<Expr>(&node.arguments[2].data);
  return terms.size() == 2 && alpha != nullptr && *alpha == 1 &&
         graph.values[terms[0]].shape == graph.values[terms[1]].shape &&
         graph.values[terms[0]].dtype == graph.values[terms[1]].dtype;
}

bool reads_indices(const Graph& graph, const Node& node) {
  // Its mask acts as a count of the source's elements.
  if (node.op.starts_with("aten.masked_scatter")) return true;
  return std::ranges::any_of(operands(node), [&](ValueId id) {
    return graph.values[id].dtype.find("int") != std::string::npos;
  });
}

std::vector<bool> find_free_strides(const Graph& graph) {
  std::vector<bool> is_free(graph.values.size(), true);
  for (const Node& node : graph.nodes) {
    for (const Write& write : node.writes) is_free[graph.root(write.target)] = false;
    if (!addresses_storage(node.op)) continue;
    for (const ValueId value : operands(node)) is_free[graph.root(value)] = false;
  }
  for (const Output& output : graph.outputs) {
    if (graph.root(output.value) != output.value) is_free[graph.root(output.value)] = false;
  }
  return is_free;
}

}  // namespace

Executable::Executable(Graph graph_to_run, std::shared_ptr<Host> embedding_host,
                       std::shared_ptr<const DiskCache> disk_cache, bool exact)
    : graph(std::move(graph_to_run)),
      host(std::move(embedding_host)),
      cache(std::move(disk_cache)),
      devices{c10::kCPU},
      planned(planned_device(graph)) {
  const std::vector<std::vector<std::string>> bound = bound_symbols(graph);
  std::vector<std::vector<int>> fed_by = trace_tangents(graph);
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    Op op{.kind = kind_of(node.op), .view = graph.is_view(n), .hands_over = hands_over(node)};
    op.accumulates = node.phase == Phase::kBackward && is_plain_sum(graph, node);
    op.fed_by = std::move(fed_by[n]);
    op.any_strides = accepts_any_strides(node.op);
    const bool is_aten = node.op.starts_with("aten.") || node.body;
    op.opaque =
        !is_aten && !op.view && (op.kind == Kind::kKernel || node.op.starts_with(ops::kPython));
    op.can_run_alone =
        is_aten && !op.view && !node.effect && bound[n].empty() &&
        (accepts_zero_indices(node.op) || node.op == ops::kFused || !reads_indices(graph, node));
    try {
      if (op.kind == Kind::kKernel) op.kernel = make_kernel(graph, node, cache, exact);
      if (op.kind == Kind::kPython && !host) throw GraphError("it needs Python");
    } catch (const GraphError& error) {
      throw GraphError(concat("cannot run ", graph.describe(n), ": ", error.what()));
    }
    ops.push_back(std::move(op));
  }
  may_keep_strides = find_free_strides(graph);
  std::set<std::string> names;
  for (const Value& value : graph.values) names.insert(value.device);
  names.erase("cpu");
  for (const std::string& name : names) devices.emplace_back(name);
}

std::vector<std::string> Executable::fallbacks() const {
  std::vector<std::string> reasons;
  for (const Op& op : ops) {
    if (op.kernel) op.kernel->list_fallbacks(reasons);
  }
  return reasons;
}

}  // namespace lowtide
