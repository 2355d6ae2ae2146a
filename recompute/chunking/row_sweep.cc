#include "recompute/chunking/row_sweep.h"

#include <algorithm>
#include <utility>

#include "core/actions/chunk/chunk_ops.h"

namespace lowtide {
namespace {

bool is_of_same_pass(const Graph& graph, ValueId root, NodeId reader) {
  return graph.nodes[graph.values[root].producer].phase == graph.nodes[reader].phase;
}

}  // namespace

RowSweep::RowSweep(const Graph& graph, const Dataflow& flow, Expr rows)
    : graph_(&graph), flow_(&flow), rows_(std::move(rows)), inside_(graph.values.size()) {}

std::optional<RowUse> RowSweep::use(NodeId n) const {
  const Node& node = graph_->nodes[n];
  const bool is_loss = node.op == kNllLoss || node.op == kNllLossBackward;
  if (flow_->writes[n].empty() || hands_over(node) || is_loss || waits(n)) return {};
  const auto is_inside = [&](const Write& write) { return inside_[graph_->root(write.target)]; };
  if (!std::ranges::all_of(node.writes, is_inside)) return {};
  RowRules rules(*graph_, rows_);
  std::optional<RowUse> found = rules.use(n, inside_);
  if (!found || rules.crop()) return {};
  const bool suits_its_pass = node.phase == Phase::kForward
                                  ? found->result != kSummed && flow_->repeatable[n]
                                  : is_linear(node, flow_->gradient);
  return suits_its_pass ? found : std::nullopt;
}

bool RowSweep::waits(NodeId n) const {
  return std::ranges::any_of(flow_->reads[n], [&](ValueId root) {
    return late_.contains(root) && is_of_same_pass(*graph_, root, n);
  });
}

void RowSweep::take(NodeId n, const RowUse& use) {
  for (const ValueId root : flow_->writes[n]) {
    if (use.result == kSummed) {
      late_.insert(root);
    } else {
      inside_[root] = true;
    }
  }
}

void RowSweep::leave(NodeId n) {
  const bool follows_loop = waits(n) || std::ranges::any_of(flow_->reads[n], [&](ValueId root) {
                              return inside_[root] && is_of_same_pass(*graph_, root, n);
                            });
  if (follows_loop) late_.insert(flow_->writes[n].begin(), flow_->writes[n].end());
}

}  // namespace lowtide
