#include "core/providers/accountant.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace lowtide {

Accountant::Accountant(const Graph& graph, const NodeStatistics& statistics)
    : graph_(graph), flow_(graph), recorded_(graph.nodes.size()) {
  const Bindings sizes = complete_bindings(graph);
  for (const Value& value : graph.values) bytes_.push_back(value.bytes.evaluate_integer(sizes));
  if (!graph.nodes.empty() && graph.nodes.back().phase == Phase::kBackward) {
    basis_ = Basis::kLifetimes;
  }
  if (statistics.empty()) return;
  const std::vector<std::string> names = statistics_names(graph);
  for (std::size_t n = 0; n < names.size(); ++n) {
    const auto row = statistics.find(names[n]);
    if (names[n].empty() || row == statistics.end()) continue;
    recorded_[n] = row->second.total();
    basis_ = Basis::kStatistics;
  }
}

Bytes Accountant::need(const Placement& placement, int provider) const {
  if (basis_ == Basis::kLifetimes) return by_lifetimes(placement, provider);
  if (basis_ == Basis::kFormula) return by_formula(placement, provider);
  Bytes total = 0;
  for (std::size_t n = 0; n < recorded_.size(); ++n) {
    if (placement.nodes[n] == provider) total += recorded_[n];
  }
  return total;
}

Bytes Accountant::by_formula(const Placement& placement, int provider) const {
  std::vector<Bytes> uncounted(graph_.values.size());
  for (const Input& input : graph_.inputs) {
    if (input.kind != InputKind::kArgument) uncounted[input.value] = bytes_[input.value];
  }
  Bytes total = 0;
  for (std::size_t n = 0; n < graph_.nodes.size(); ++n) {
    if (placement.nodes[n] != provider) continue;
    Bytes bytes = 0;
    for (const ValueId root : flow_.reads[n]) bytes += std::exchange(uncounted[root], 0);
    for (const ValueId root : flow_.writes[n]) {
      bytes += graph_.values[root].bytes.as_integer().value_or(0);
    }
    total += bytes + (bytes / 2);
  }
  return total;
}

Bytes Accountant::by_lifetimes(const Placement& placement, int provider) const {
  // The nodes during which the provider holds each storage or a copy of it, both ends included.
  const auto end = static_cast<NodeId>(graph_.nodes.size());
  std::vector<NodeId> first(graph_.values.size(), end + 1);
  std::vector<NodeId> last(graph_.values.size(), kNone);
  const auto hold = [&](ValueId root, NodeId from, NodeId until) {
    first[root] = std::min(first[root], from);
    last[root] = std::max(last[root], until);
  };
  for (std::size_t i = 0; i < graph_.inputs.size(); ++i) {
    if (placement.inputs[i] == provider) hold(graph_.inputs[i].value, 0, end);
  }
  for (std::size_t k = 0; k < graph_.outputs.size(); ++k) {
    const ValueId root = graph_.root(graph_.outputs[k].value);
    if (placement.outputs[k] == provider)
      hold(root, std::max(graph_.values[root].producer, 0), end);
  }
  for (NodeId n = 0; n < end; ++n) {
    if (placement.nodes[n] != provider) continue;
    const bool stays = graph_.nodes[n].op == ops::kGradient;
    for (const ValueId root : flow_.reads[n]) hold(root, n, stays ? end : n);
    for (const ValueId root : flow_.writes[n]) {
      hold(root, n, flow_.readers[root].empty() ? n : flow_.readers[root].back());
    }
  }

  std::vector<Bytes> held(graph_.nodes.size() + 2);
  for (std::size_t root = 0; root < first.size(); ++root) {
    if (last[root] == kNone) continue;
    held[first[root]] += bytes_[root];
    held[last[root] + 1] -= bytes_[root];
  }
  std::partial_sum(held.begin(), held.end(), held.begin());
  return std::ranges::max(held);
}

}  // namespace lowtide
