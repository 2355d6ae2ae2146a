#include "recompute/cost/roofline.h"

#include <algorithm>
#include <vector>

#include "core/actions/chunk/chunk_ops.h"
#include "core/ops/op_traits.h"
#include "recompute/chunking/work.h"

namespace lowtide {
namespace {

double flops_of(const Graph& graph, const Node& node, const Bindings& sizes) {
  const Contraction rule = op_info(node.op).contraction;
  if (rule.products == 0) return 0;
  const auto operand = [&](int at) -> const Value& {
    return graph.values[at < 0 ? defined_values(node).at(0) : operands(node).at(at)];
  };
  const std::vector<Expr>& inner = operand(rule.inner).shape;
  const auto dimension = [&](int d) { return d < 0 ? std::ssize(inner) + d : d; };
  double flops = 2 * rule.products * element_count(operand(rule.outer), sizes);
  for (auto d = dimension(rule.first); d <= dimension(rule.last); ++d) {
    flops *= static_cast<double>(inner.at(d).evaluate_integer(sizes));
  }
  // A stack of matrices divides the columns of a single one among them.
  const std::vector<Expr>& outer = operand(rule.outer).shape;
  if (node.op == kGroupedProductOp && outer.size() > inner.size()) {
    flops /= std::max(1.0, as_double(outer.front().evaluate(sizes)));
  }
  return flops;
}

double median_or(std::vector<double> rates, double otherwise) {
  if (rates.empty()) return otherwise;
  const auto middle = rates.begin() + std::ssize(rates) / 2;
  std::ranges::nth_element(rates, middle);
  return *middle;
}

}  // namespace

double element_count(const Value& value, const Bindings& sizes) {
  double count = 1;
  for (const Expr& size : value.shape) count *= static_cast<double>(size.evaluate_integer(sizes));
  return count;
}

Work work_of(const Graph& graph, NodeId node, const Bindings& sizes) {
  const Node& described = graph.nodes[node];
  Work work;
  if (graph.is_view(node) || hands_over(described) || described.op.starts_with("aten.empty")) {
    return work;
  }
  if (described.op == ops::kChunked) return chunked_work(described, sizes);
  work.flops = flops_of(graph, described, sizes);
  for (const std::vector<ValueId>& values : {operands(described), defined_values(described)}) {
    for (const ValueId id : values) {
      const Value& value = graph.values[id];
      if (value.kind != ValueKind::kTensor) continue;
      work.bytes += element_count(value, sizes) * static_cast<double>(element_bytes(value.dtype));
    }
  }
  return work;
}

Roofline Roofline::assumed(bool on_cpu) {
  return on_cpu ? Roofline{2e-6, 1e11, 1e10} : Roofline{5e-6, 3e14, 2e12};
}

Roofline Roofline::calibrated(std::span<const TimedWork> samples) const {
  std::vector<double> arithmetic;
  std::vector<double> traffic;
  for (const auto& [work, seconds] : samples) {
    if (work.bytes < kSmallestTimedBytes || seconds <= 0) continue;
    (work.flops > 0 ? arithmetic : traffic)
        .push_back((work.flops > 0 ? work.flops : work.bytes) / seconds);
  }
  return {launch_seconds, median_or(arithmetic, flops_per_second),
          median_or(traffic, bytes_per_second)};
}

double Roofline::seconds(Work work) const {
  return launch_seconds + std::max(work.flops / flops_per_second, work.bytes / bytes_per_second);
}

}  // namespace lowtide
