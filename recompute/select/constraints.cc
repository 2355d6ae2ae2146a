#include "recompute/select/constraints.h"

#include <algorithm>
#include <utility>

#include "core/ops/op_traits.h"
#include "recompute/ort/cluster_match.h"
#include "recompute/plans/plan_source.h"
#include "recompute/plans/rule_form.h"
#include "recompute/select/layerwise.h"
#include "recompute/select/rule_match.h"
#include "recompute/select/suggestions.h"

namespace lowtide {
namespace {

constexpr std::size_t kMaxWarnings = 32;

// Whether `reader`, which reads `result`, is the backward of the PythonOp or attention kernel that
// makes it.
bool is_own_backward(const Graph& graph, const Node& reader, const Value& result) {
  if (result.kind == ValueKind::kContext) return reader.op == ops::kPythonBackward;
  const Node& forward = graph.nodes[result.producer];
  return is_attention_kernel(forward.op) && base_name(reader.op).ends_with("_backward") &&
         reader.call == forward.call;
}

class Resolver {
 public:
  Resolver(const Activations& activations, std::span<const Candidate> candidates, const Plan& plan)
      : activations_(activations),
        graph_(activations.graph),
        flow_(activations.flow),
        candidates_(candidates),
        plan_(plan),
        demands_(layerwise_demands(activations, candidates, plan.layerwise)) {}

  Constraints run() && {
    for (const ClusterRequest& request : plan_.clusters) apply(request);
    for (const Rule& rule : plan_.rules) apply(rule);
    if (faults_ > kMaxWarnings) {
      warnings_.push_back(concat(plan_.source, ": and ", faults_ - kMaxWarnings, " more warnings"));
    }
    return {std::move(demands_), std::move(warnings_)};
  }

 private:
  // `text` is a function, since finding the nearest names takes time.
  template <typename Text>
  void warn(const Text& text) {
    if (++faults_ <= kMaxWarnings) warnings_.push_back(concat(plan_.source, ": ", text()));
  }

  void apply(const ClusterRequest& request) {
    if (request.strategy == Strategy::kOff || request.count == 0) return;
    std::vector<Match> matches =
        match_cluster(activations_, candidates_, request.id, request.strategy);
    if (matches.empty()) {
      warn([&] {
        return concat(in_quotes(request.text()), " matches no recomputable subgraph",
                      suggest_ids(candidates_, request.id));
      });
    }
    if (request.count != ClusterRequest::kAll) {
      matches = select_occurrences(std::move(matches), occurrence::First{request.count});
    }
    recompute(matches);
  }

  void apply(const Rule& rule) {
    const auto warn_of_rule = [&](const auto& fault) {
      warn([&] { return concat("the rule ", rule_text(rule), ' ', fault()); });
    };
    std::vector<Match> matches = match_rule(activations_, candidates_, rule);
    const std::int64_t count = std::ssize(matches);
    if (count == 0) {
      warn_of_rule(
          [&] { return "matches nothing" + suggest_names(activations_, candidates_, rule); });
      return;
    }
    if (const auto* indices = std::get_if<occurrence::Indices>(&rule.occurrences)) {
      if (std::ranges::any_of(*indices, [&](std::int64_t i) { return i < -count || i >= count; })) {
        warn_of_rule([&] { return concat("has only the occurrences 0 to ", count - 1); });
      }
    }
    matches = select_occurrences(std::move(matches), rule.occurrences);
    if (rule.action != Action::kRecompute) {
      const Demand demand = rule.action == Action::kKeep ? Demand::kKeep : Demand::kOffload;
      for (const Match& match : matches) keep(match, demand);
      return;
    }
    if (const NodeId n = first_refusal(matches); n != kNone) {
      warn_of_rule([&] { return concat("cannot recompute ", refusal(n)); });
    } else if (!matches.empty() && !std::ranges::any_of(matches, [&](const Match& match) {
                 return holds_memory(match);
               })) {
      warn_of_rule([] { return "saves nothing: backward reads no result of what it selects"; });
    }
    recompute(matches);
  }

  void keep(const Match& match, Demand demand) {
    for (const NodeId n : match.nodes) {
      for (const ValueId result : flow_.writes[n]) {
        demands_[result] = demand;
        // Without its query, key and value, attention's backward would need most of the layer.
        for (const NodeId reader : flow_.readers[result]) {
          if (!is_own_backward(graph_, graph_.nodes[reader], graph_.values[result])) continue;
          for (const ValueId saved : flow_.reads[reader]) {
            if (activations_.stashed[saved] && !graph_.is_input(saved)) {
              demands_[saved] = demand;
            }
          }
        }
      }
    }
  }

  // The outputs of a module call are kept, as torch.utils.checkpoint would keep them, if it has
  // submodules or feeds another of `matches`. Otherwise the first read in backward would bring back
  // a whole stack of layers at once. The output of a leaf, such as an activation, is recomputed.
  void recompute(const std::vector<Match>& matches) {
    std::vector<ScopeId> call_of;  // By node.
    for (const Match& match : matches) {
      if (match.call == kNone) continue;
      call_of.resize(graph_.nodes.size(), kNone);
      for (const NodeId n : match.nodes) call_of[n] = match.call;
    }
    for (const Match& match : matches) {
      const bool has_submodules = std::ranges::any_of(
          match.nodes, [&](NodeId n) { return graph_.nodes[n].scope != match.call; });
      const auto needs_boundary = [&](NodeId reader) {
        return match.call != kNone && graph_.nodes[reader].phase == Phase::kForward &&
               call_of[reader] != match.call && (has_submodules || call_of[reader] != kNone);
      };
      for (const NodeId n : match.nodes) {
        if (!flow_.repeatable[n]) continue;
        for (const ValueId storage : flow_.writes[n]) {
          if (!std::ranges::any_of(flow_.readers[storage], needs_boundary)) {
            demands_[storage] = Demand::kRecompute;
          } else if (demands_[storage] == Demand::kFree) {
            demands_[storage] = Demand::kKeep;
          }
        }
      }
      for (const ValueId storage : match.narrow) demands_[storage] = Demand::kKeep;
    }
  }

  [[nodiscard]] bool holds_memory(const Match& match) const {
    return std::ranges::any_of(match.nodes, [&](NodeId n) {
      return std::ranges::any_of(flow_.writes[n], [&](ValueId storage) {
        return activations_.stashed[storage] || is_kept(demands_[storage]);
      });
    });
  }

  // A selected node that may not run again. Within a whole module, only one that stashes counts.
  [[nodiscard]] NodeId first_refusal(const std::vector<Match>& matches) const {
    for (const Match& match : matches) {
      for (const NodeId n : match.nodes) {
        if (flow_.repeatable[n] || graph_.nodes[n].op == ops::kSnapshot) continue;
        if (match.call == kNone || holds_memory({.nodes = {n}})) return n;
      }
    }
    return kNone;
  }

  [[nodiscard]] std::string refusal(NodeId n) const {
    const Node& node = graph_.nodes[n];
    if (node.op == ops::kPython && node.effect) {
      return concat(node.origin, ": this autograd.Function is not known to be safe to run twice");
    }
    return concat(graph_.describe(n), node.effect ? ": it has a side effect"
                                                  : ": a second run might choose differently");
  }

  const Activations& activations_;
  const Graph& graph_;
  const Dataflow& flow_;
  std::span<const Candidate> candidates_;
  const Plan& plan_;
  std::vector<Demand> demands_;
  std::vector<std::string> warnings_;
  std::size_t faults_ = 0;
};

}  // namespace

Constraints resolve_constraints(const Activations& activations,
                                std::span<const Candidate> candidates, const Plan& plan) {
  return Resolver(activations, candidates, plan).run();
}

}  // namespace lowtide
