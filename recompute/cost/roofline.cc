#include "recompute/cost/roofline.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/ops/op_traits.h"
#include "flash_attn/recompute_rules.h"
#include "recompute/chunking/work.h"

namespace lowtide {
namespace {

// Each element of `outer` takes one multiply-add per element of `inner`, but for one dimension.
struct Contraction {
  std::string_view op;
  int outer, inner;  // Positions among the operands; -1 is the result.
  int skipped;       // The dimension of `inner` that `outer` shares; negative from the end.
  double passes = 1;
};

constexpr std::array kContractions{
    Contraction{"aten.mm", -1, 1, -1},
    Contraction{"aten.addmm", -1, 2, -1},
    Contraction{"aten._scaled_mm", -1, 1, -1},
    Contraction{"aten.convolution", -1, 1, 0},
    Contraction{"aten.convolution_backward", 0, 2, 0, 2},
};

double flops_of(const Graph& graph, const Node& node, const Bindings& sizes) {
  const std::vector<ValueId> read = operands(node);
  const std::vector<ValueId> made = defined_values(node);
  const auto operand = [&](int at) -> const Value& {
    return graph.values[at < 0 ? made.at(0) : read.at(at)];
  };
  const auto size = [&](const Value& value, int dimension) {
    const auto rank = static_cast<int>(value.shape.size());
    const Expr& extent = value.shape.at(dimension < 0 ? rank + dimension : dimension);
    return std::max(1.0, static_cast<double>(extent.evaluate_integer(sizes)));
  };
  const std::string_view op = without_overload(node.op);
  for (const Contraction& rule : kContractions) {
    if (rule.op != op) continue;
    const Value& inner = operand(rule.inner);
    return 2 * rule.passes * element_count(operand(rule.outer), sizes) *
           element_count(inner, sizes) / size(inner, rule.skipped);
  }
  if (op == "aten.bmm" || op == "aten.baddbmm") {
    return 2 * element_count(operand(-1), sizes) * size(graph.values[read.back()], -2);
  }
  // Attention has two products of queries by keys, and its backward five.
  if (is_attention_kernel(node.op))
    return 4 * element_count(operand(0), sizes) * size(operand(1), -2);
  if (op.starts_with("aten._scaled_dot_product") && op.ends_with("_backward")) {
    return 10 * element_count(operand(1), sizes) * size(operand(2), -2);
  }
  return 0;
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
