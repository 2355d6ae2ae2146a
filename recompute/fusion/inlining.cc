#include "recompute/fusion/inlining.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/fusion/node_groups.h"
#include "core/ops/op_traits.h"
#include "recompute/budget/min_cut.h"
#include "recompute/fusion/kernel_cost.h"

namespace lowtide::fusion {
namespace {

using budget::FlowNetwork;

// Holding a byte until backward counts as much as moving it this many times.
constexpr Bytes kHoldingWeight = 2;
constexpr Bytes kMaxWeighedBytes = Bytes{1} << 40;

// The gradient of a maximum goes where the operand equals the result. A recomputed operand must
// then have the forward pass's last bit, which another kernel need not give.
bool tests_equality(const Graph& graph, const Group& group) {
  return std::ranges::any_of(group, [&](NodeId n) {
    const std::string_view op = without_overload(graph.nodes[n].op);
    return op == "aten.eq" || op == "aten.ne";
  });
}

class Inlining {
 public:
  Inlining(const Graph& graph, const std::vector<Group>& forward, const std::vector<bool>& allowed)
      : graph_(graph), groups_(graph), flow_(groups_.flow()), temporary_(graph.values.size()) {
    for (const Group& group : forward) {
      const auto is_inside = [&](NodeId n) { return std::ranges::binary_search(group, n); };
      const auto is_unstored = [&](NodeId n) { return is_inside(n) || !is_forward(n); };
      for (const NodeId n : group) {
        if (!allowed[n] || !flow_.repeatable[n] || flow_.writes[n].size() != 1) continue;
        if (std::ranges::any_of(flow_.reads[n], [&](ValueId v) { return may_be_lost(v); }))
          continue;
        const ValueId storage = flow_.writes[n].front();
        const std::vector<NodeId>& readers = flow_.readers[storage];
        temporary_[storage] = !flow_.returned[storage] && std::ranges::any_of(readers, is_inside) &&
                              std::ranges::all_of(readers, is_unstored);
      }
    }
  }

  void run(std::vector<Group>& backward) {
    std::vector<bool> inlines(graph_.nodes.size());  // By backward node.
    for (const Group& group : backward) {
      for (const NodeId n : group) inlines[n] = !tests_equality(graph_, group);
    }
    // A group that cannot take its recomputation reads what eager would, which changes the cut.
    for (bool is_settled = false; !is_settled;) {
      const std::vector<bool> recomputed = cut(inlines);
      std::vector<Group> grown = backward;
      is_settled = true;
      for (std::size_t g = 0; g < grown.size(); ++g) {
        if (!inlines[backward[g].back()]) continue;
        grown[g] = with_sources(backward[g], recomputed);
        if (grown[g] == backward[g] || can_run(grown[g])) continue;
        for (const NodeId n : backward[g]) inlines[n] = false;
        is_settled = false;
      }
      if (is_settled) backward = std::move(grown);
    }
  }

 private:
  [[nodiscard]] bool is_forward(NodeId n) const { return graph_.nodes[n].phase == Phase::kForward; }

  // The caller may change it before backward, as eager allows. With memory to spare, nothing should
  // then miss its old values. An output that backward does not read itself is copied on a write.
  [[nodiscard]] bool may_be_lost(ValueId storage) const {
    return graph_.is_input(storage) ||
           (flow_.returned[storage] && !is_forward(flow_.readers[storage].back()));
  }

  [[nodiscard]] bool can_run(const Group& group) {
    const auto is_with_last = [&](NodeId n) {
      return graph_.nodes[n].provider == graph_.nodes[group.back()].provider;
    };
    return std::ranges::all_of(group, is_with_last) && kernels_.of(group);
  }

  // By value: it is recomputed. Need flows from backward's reads toward the forward pass's inputs.
  [[nodiscard]] std::vector<bool> cut(const std::vector<bool>& inlines) const {
    const auto count = static_cast<ValueId>(graph_.values.size());
    FlowNetwork network;
    std::vector<int> needs;
    std::vector<bool> avoidable(count);
    for (ValueId v = 0; v < count; ++v) {
      const std::vector<NodeId>& readers = flow_.readers[v];
      const bool is_held = std::ranges::any_of(
          readers, [&](NodeId reader) { return !is_forward(reader) && !inlines[reader]; });
      avoidable[v] = temporary_[v] && !is_held;
      const Bytes bytes = std::clamp<Bytes>(
          graph_.values[v].bytes.evaluate_integer(groups_.sizes()), 1, kMaxWeighedBytes);
      const Bytes weight =
          1 + (avoidable[v] ? 1 : 0) + (is_held || graph_.is_input(v) ? 0 : kHoldingWeight);
      const int needed = network.add_vertex(0);
      const int rebuilt = network.add_vertex(avoidable[v] ? 0 : FlowNetwork::kUnlimited);
      network.add_edge(needed, rebuilt, bytes * weight);
      if (!readers.empty() && !is_forward(readers.back())) needs.push_back(needed);
    }
    for (ValueId v = 0; v < count; ++v) {
      if (!avoidable[v]) continue;
      for (const ValueId source : flow_.reads[graph_.values[v].producer]) {
        network.add_edge(2 * v + 1, 2 * source, FlowNetwork::kUnlimited);
      }
    }
    budget::Effort effort({});
    const std::vector<bool> reached = network.cut(needs, effort);
    std::vector<bool> recomputed(count);
    for (ValueId v = 0; v < count; ++v) recomputed[v] = avoidable[v] && reached[2 * v + 1];
    return recomputed;
  }

  [[nodiscard]] Group with_sources(const Group& group, const std::vector<bool>& recomputed) const {
    std::set<NodeId> members(group.begin(), group.end());
    for (Group pending = group; !pending.empty();) {
      const NodeId n = pending.back();
      pending.pop_back();
      for (const ValueId storage : flow_.reads[n]) {
        const NodeId producer = graph_.values[storage].producer;
        if (recomputed[storage] && members.insert(producer).second) pending.push_back(producer);
      }
    }
    return {members.begin(), members.end()};
  }

  const Graph& graph_;
  NodeGroups groups_;
  KernelCosts kernels_{graph_, groups_};
  const Dataflow& flow_;
  std::vector<bool> temporary_;  // By value: a forward kernel would not store it but for backward.
};

}  // namespace

void inline_recomputation(const Graph& graph, const std::vector<Group>& forward,
                          const std::vector<bool>& allowed, std::vector<Group>& backward) {
  Inlining(graph, forward, allowed).run(backward);
}

}  // namespace lowtide::fusion
