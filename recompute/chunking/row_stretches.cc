#include "recompute/chunking/row_stretches.h"

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <utility>

#include "core/actions/chunk/chunk_ops.h"
#include "core/actions/chunk/chunk_region.h"
#include "recompute/chunking/forward_stretches.h"
#include "recompute/chunking/row_sweep.h"

namespace lowtide {
namespace {

// A linear layer flattens [..., positions, features] for its product. The model's width is the
// largest that a product has on both sides, which no adapter, MLP or head exceeds.
std::vector<SequenceRows> sequence_rows(const Graph& graph) {
  std::vector<SequenceRows> found;
  for (const Node& node : graph.nodes) {
    if (node.phase != Phase::kForward || !is_matrix_product(node)) continue;
    const std::vector<ValueId> read = operands(node);
    const Value& input = graph.values[read.end()[-2]];
    const std::vector<Expr>& weight = graph.values[read.back()].shape;
    if (input.producer == kNone || !is_reshape(graph.nodes[input.producer])) continue;
    const std::vector<Expr>& unflattened =
        graph.values[operands(graph.nodes[input.producer]).front()].shape;
    if (unflattened.size() < 3 || input.shape.size() != 2 || weight.size() != 2) continue;
    const std::int64_t width =
        std::min(weight[0].as_integer().value_or(0), weight[1].as_integer().value_or(0));
    const auto same = std::ranges::find(found, input.shape[0], &SequenceRows::rows);
    if (same == found.end()) {
      found.push_back({input.shape[0], {unflattened.end()[-2], width}});
    } else if (width > same->context.width.as_integer()) {
      same->context = {unflattened.end()[-2], width};
    }
  }
  std::erase_if(found, [](const SequenceRows& known) { return !known.context.may_be_long(); });
  return found;
}

// Completes stretches of the forward pass.
class Completion {
 public:
  Completion(const Graph& graph, const Dataflow& flow, const std::vector<WideRegion>& others,
             const std::set<std::string>& kept)
      : graph_(graph),
        flow_(flow),
        kept_(kept),
        limits_{std::vector<bool>(graph.nodes.size()), std::vector<bool>(graph.values.size())} {
    for (const WideRegion& region : others) {
      if (!region.refusal.empty() && !region.is_kept) continue;
      if (region.kind == WideRegion::Kind::kMlp && !region.is_kept) {
        for (const NodeId n : region.nodes) mlp_of_[n] = &region;
        for (const ValueId root : region.wide) limits_.is_wide[root] = true;
      } else {
        for (const NodeId n : region.nodes) limits_.is_taken[n] = true;
      }
    }
    for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
      const Node& node = graph.nodes[n];
      if (node.call == kNone) continue;
      Call& call = calls_[node.call];
      if (node.phase == Phase::kBackward) {
        call.backward.push_back(n);
      } else if (!graph.is_view(n)) {
        call.computes = true;
      } else {
        views_[graph.root(operands(node).front())].push_back(node.call);
      }
    }
  }

  [[nodiscard]] const StretchLimits& limits() const { return limits_; }

  std::optional<RowStretch> complete(const std::vector<NodeId>& forward,
                                     const SequenceRows& sequences) {
    std::set<NodeId> members = joining(forward, sequences.rows);
    drop_stray_nodes(members);
    const auto seed =
        std::ranges::find_if(members, [&](NodeId n) { return is_matrix_product(graph_.nodes[n]); });
    if (seed == members.end() || splits_an_mlp(members)) return {};
    RowStretch stretch{{*seed}, hidden_storages(members), sequences.context};
    std::ranges::remove_copy(members, std::back_inserter(stretch.nodes), *seed);
    const auto is_kept = [&](ValueId root) { return kept_.contains(graph_.values[root].name); };
    if (stretch.hidden.empty() || std::ranges::any_of(stretch.hidden, is_kept)) return {};
    try {
      if (ChunkRegion(graph_, flow_, stretch.nodes).lazy_output != kNone) return {};
    } catch (const Unchunkable&) {
      return {};
    }
    for (const NodeId n : members) limits_.is_taken[n] = true;
    return stretch;
  }

 private:
  struct Call {
    std::vector<NodeId> backward;
    bool computes = false;  // It does more than make views.
  };

  void add_backward(int call, std::set<NodeId>& nodes) const {
    nodes.insert(calls_.at(call).backward.begin(), calls_.at(call).backward.end());
  }

  // A backward node goes with the call that it differentiates. If that only views one of the
  // stretch's storages, it may be part of what follows the stretch, so it must feed nothing else.
  [[nodiscard]] std::set<NodeId> backward_of(const std::vector<NodeId>& forward,
                                             const RowSweep& fresh) const {
    std::set<NodeId> nodes;
    std::set<NodeId> of_views;
    for (const NodeId n : forward) {
      if (graph_.nodes[n].call != kNone) add_backward(graph_.nodes[n].call, nodes);
      for (const ValueId root : flow_.writes[n]) {
        const auto views = views_.find(root);
        if (views == views_.end()) continue;
        for (const int call : views->second) {
          if (!calls_.at(call).computes) add_backward(call, of_views);
        }
      }
    }
    const auto leaves = [&](ValueId root) { return is_read_outside(root, nodes); };
    for (auto n = of_views.rbegin(); n != of_views.rend(); ++n) {
      if (fresh.use(*n) && std::ranges::none_of(flow_.writes[*n], leaves)) nodes.insert(*n);
    }
    return nodes;
  }

  // Those of both passes that one loop each can run.
  [[nodiscard]] std::set<NodeId> joining(const std::vector<NodeId>& forward,
                                         const Expr& rows) const {
    RowSweep sweep(graph_, flow_, rows);
    std::set<NodeId> members;
    for (const std::set<NodeId>& wanted :
         {std::set(forward.begin(), forward.end()), backward_of(forward, sweep)}) {
      if (wanted.empty()) continue;
      for (NodeId n = *wanted.begin(); n <= *wanted.rbegin(); ++n) {
        const bool may_join = wanted.contains(n) && !limits_.is_taken[n];
        if (const std::optional<RowUse> use = may_join ? sweep.use(n) : std::nullopt) {
          sweep.take(n, *use);
          members.insert(n);
        } else {
          sweep.leave(n);
        }
      }
    }
    return members;
  }

  [[nodiscard]] bool is_read_outside(ValueId root, const std::set<NodeId>& members) const {
    return flow_.returned[root] ||
           std::ranges::any_of(flow_.readers[root], [&](NodeId n) { return !members.contains(n); });
  }

  // Backward's loop is skipped where its gradients are absent, so it may give nothing but
  // gradients.
  void drop_stray_nodes(std::set<NodeId>& members) const {
    for (const NodeId n : std::vector(members.rbegin(), members.rend())) {
      if (graph_.nodes[n].phase == Phase::kForward) break;
      const auto is_stray = [&](ValueId root) {
        return !flow_.gradient[root] && is_read_outside(root, members);
      };
      if (std::ranges::any_of(flow_.writes[n], is_stray)) members.erase(n);
    }
  }

  [[nodiscard]] bool splits_an_mlp(const std::set<NodeId>& members) const {
    std::unordered_map<const WideRegion*, std::size_t> shared;
    for (const NodeId n : members) {
      if (const auto found = mlp_of_.find(n); found != mlp_of_.end()) ++shared[found->second];
    }
    return std::ranges::any_of(
        shared, [](const auto& entry) { return entry.second != entry.first->nodes.size(); });
  }

  [[nodiscard]] std::vector<ValueId> hidden_storages(const std::set<NodeId>& members) const {
    std::vector<ValueId> hidden;
    for (const NodeId n : members) {
      std::ranges::copy_if(flow_.writes[n], std::back_inserter(hidden),
                           [&](ValueId root) { return !is_read_outside(root, members); });
    }
    return hidden;
  }

  const Graph& graph_;
  const Dataflow& flow_;
  const std::set<std::string>& kept_;
  StretchLimits limits_;
  std::unordered_map<NodeId, const WideRegion*> mlp_of_;
  std::unordered_map<int, Call> calls_;
  std::unordered_map<ValueId, std::vector<int>> views_;  // By storage: the calls that view it.
};

}  // namespace

RowStretches::RowStretches(std::vector<SequenceRows> sequences, std::set<std::string> kept)
    : sequences_(std::move(sequences)), kept_(std::move(kept)) {}

std::vector<const RowStretch*> RowStretches::at(const Graph& graph,
                                                const std::vector<WideRegion>& regions,
                                                const Bindings& sizes) const {
  const auto is_long = [&](const SequenceRows& some) { return some.context.is_long(sizes); };
  if (std::ranges::none_of(sequences_, is_long)) return {};
  std::call_once(is_found_, [&] {
    const Dataflow flow(graph);
    Completion completion(graph, flow, regions, kept_);
    for (const SequenceRows& sequences : sequences_) {
      for (const std::vector<NodeId>& forward :
           forward_stretches(graph, flow, sequences.rows, completion.limits())) {
        std::optional<RowStretch> stretch = completion.complete(forward, sequences);
        if (stretch) found_.push_back(*std::move(stretch));
      }
    }
  });
  std::vector<const RowStretch*> due;
  for (const RowStretch& stretch : found_) {
    if (stretch.context.is_long(sizes)) due.push_back(&stretch);
  }
  return due;
}

std::optional<WideRegion> find_stretch_region(const Graph& graph,
                                              const std::set<std::string>& kept) {
  std::vector<SequenceRows> sequences = sequence_rows(graph);
  if (sequences.empty()) return {};
  return WideRegion{.kind = WideRegion::Kind::kStretches,
                    .stretches = std::make_shared<const RowStretches>(std::move(sequences), kept)};
}

}  // namespace lowtide
