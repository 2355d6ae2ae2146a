#include "recompute/step/report.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "recompute/step/variant_planner.h"

namespace lowtide {
namespace {

void report_chunks(const Graph& plain, StepReport& report) {
  std::set<std::string> regions;
  for (const Node& node : plain.nodes) {
    if (node.op != ops::kChunked) continue;
    const ChunkedNode loop = ChunkedNode::of(node);
    regions.insert(loop.symbol);
    const Graph& body = node.body->graph;
    for (NodeId n = 0; n < loop.repeats && std::cmp_less(n, body.nodes.size()); ++n) {
      if (body.is_view(n)) continue;
      ++report.recomputed_ops;
      report.recomputed.push_back({body.module_path(n), body.nodes[n].op, body.nodes[n].origin});
    }
  }
  report.chunked_regions = static_cast<int>(regions.size());
}

int fused_kernels_in(const Node& node) {
  if (node.op == ops::kChunked && ChunkedNode::of(node).mode == ChunkedNode::Mode::kRun) {
    return static_cast<int>(std::ranges::count(node.body->graph.nodes, ops::kFused, &Node::op));
  }
  return static_cast<int>(node.op == ops::kFused);
}

}  // namespace

void StepReport::append(const StepReport& segment) {
  recomputed_ops += segment.recomputed_ops;
  recomputed_python_ops += segment.recomputed_python_ops;
  chunked_regions += segment.chunked_regions;
  fused_kernels += segment.fused_kernels;
  recomputed.insert(recomputed.end(), segment.recomputed.begin(), segment.recomputed.end());
  for (const std::string& line : segment.unchunked) {
    if (std::ranges::count(unchunked, line) == 0) unchunked.push_back(line);
  }
  for (const PlanRow& row : segment.table) {
    const auto same = std::ranges::find(table, row.config, &PlanRow::config);
    if (same == table.end()) {
      table.push_back(row);
      continue;
    }
    same->frequency += row.frequency;
    same->applied += row.applied;
    same->on = same->applied > 0;
    same->saved_bytes += row.saved_bytes;
    // Each segment has symbols of its own.
    same->saved_symbolic = std::to_string(same->saved_bytes);
  }
  std::ranges::stable_sort(table, std::greater<>(), &PlanRow::saved_bytes);
}

StepReport describe(const PlannedCall& call, const Bindings& sizes) {
  StepReport report;
  for (const NodeId n : call.plan->schedule.runs) {
    report.fused_kernels += fused_kernels_in(call.graph().nodes[n]);
  }
  const Graph& plain = call.variant->optimized.plain;
  const Schedule schedule = call.variant->optimized.unfused(call.plan->schedule);
  report.table = plan_table(plain, schedule, sizes);
  std::vector<int> runs(plain.nodes.size());
  for (const NodeId node : schedule.runs) ++runs[node];
  for (NodeId n = 0; std::cmp_less(n, runs.size()); ++n) {
    if (runs[n] < 2) continue;
    const Node& node = plain.nodes[n];
    report.recomputed_ops += runs[n] - 1;
    if (node.op == ops::kPython) report.recomputed_python_ops += runs[n] - 1;
    report.recomputed.push_back({plain.module_path(n), node.op, node.origin});
  }
  report_chunks(plain, report);
  return report;
}

std::vector<std::string> streamed_weights(const Graph& graph, const Usage& usage) {
  std::vector<std::string> labels;
  for (int i = 0; std::cmp_less(i, graph.inputs.size()); ++i) {
    if (usage.streams(i)) labels.push_back(graph.inputs[i].label);
  }
  return labels;
}

Bytes streamed_bytes(const PlannedCall& call, const Bindings& sizes) {
  const Graph& graph = call.graph();
  const Bindings all = complete_bindings(graph, sizes);
  const Schedule& schedule = call.plan->schedule;
  Bytes bytes = 0;
  for (const Transfer& transfer : schedule.transfers) {
    if (graph.is_input(transfer.storage) && !schedule.sends_gradient(transfer))
      bytes += graph.values[transfer.storage].bytes.evaluate_integer(all);
  }
  return bytes;
}

Bytes peak_as_used(const StepPlanner& planner, const PlannedCall& call, const Request& actual) {
  const Variant& variant = *call.variant;
  const Bindings sizes = complete_bindings(call.graph(), actual.sizes);
  const Bytes allocated =
      simulate(call.graph(), call.plan->program, sizes, variant.usage_for(actual.usage, false),
               planner.costs(variant, sizes).scratch)
          .peak;
  // While a layout is followed, PyTorch counts all of the arena as allocated.
  const Bytes laid_out = call.arena && call.arena->layout ? call.arena->peak : 0;
  return std::max(allocated, laid_out) + variant.built_bytes(sizes, actual.usage, actual.built);
}

double seconds_as_used(const StepPlanner& planner, const PlannedCall& call, const Request& actual) {
  CostSource known;
  return VariantPlanner(call.variant, actual, planner.costs(*call.variant, actual.sizes), known,
                        nullptr)
             .seconds_of(*call.plan) +
         call.transfer_seconds;
}

}  // namespace lowtide
