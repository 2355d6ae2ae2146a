#include "recompute/fusion/planned_fusion.h"

#include <string_view>
#include <unordered_map>
#include <utility>

#include "recompute/select/activations.h"
#include "recompute/select/scheduler.h"

namespace lowtide {
namespace {

// Fusion keeps the names of values.
std::unordered_map<std::string_view, ValueId> values_by_name(const Graph& graph) {
  std::unordered_map<std::string_view, ValueId> named;
  for (ValueId v = 0; std::cmp_less(v, graph.values.size()); ++v) named[graph.values[v].name] = v;
  return named;
}

std::vector<bool> repeated_in(const Graph& graph, const Schedule& schedule) {
  std::vector<bool> ran(graph.nodes.size());
  std::vector<bool> repeated(graph.nodes.size());
  for (const NodeId n : schedule.runs) {
    repeated[n] = ran[n];
    ran[n] = true;
  }
  return repeated;
}

}  // namespace

FusionLimits limits_from(const Graph& plain, const RecomputeResult& asked, bool has_budget) {
  FusionLimits limits{.repeated = repeated_in(plain, asked.schedule)};
  limits.recomputable = has_budget ? std::vector<bool>(plain.nodes.size(), true) : limits.repeated;
  for (std::size_t v = 0; v < asked.demands.size(); ++v) {
    const NodeId producer = plain.values[v].producer;
    if (is_kept(asked.demands[v]) && producer != kNone) limits.recomputable[producer] = false;
  }
  return limits;
}

RecomputeResult carried_over(const Graph& plain, const Graph& fused, RecomputeResult asked) {
  const auto named = values_by_name(plain);
  const std::vector<bool> repeated = repeated_in(plain, asked.schedule);
  const std::vector<bool> held = held_storages(Activations(plain), asked.schedule);
  const Activations activations(fused);
  std::vector<Demand> followed(fused.values.size(), Demand::kKeep);
  std::vector<Demand> demands(fused.values.size(), Demand::kFree);
  for (ValueId v = 0; std::cmp_less(v, fused.values.size()); ++v) {
    if (fused.root(v) != v || fused.is_input(v)) continue;
    if (fused.nodes[activations.producer(v)].phase != Phase::kForward) continue;
    const ValueId twin = named.at(fused.values[v].name);
    const Demand demand = asked.demands.empty() ? Demand::kFree : asked.demands[twin];
    if (activations.recomputable(v) || is_kept(demand)) demands[v] = demand;
    if (activations.recomputable(v) && repeated[plain.values[twin].producer] && !held[twin]) {
      followed[v] = Demand::kRecompute;
    }
  }
  asked.schedule = schedule_recomputation(activations, followed);
  asked.demands = std::move(demands);
  return asked;
}

std::vector<std::vector<NodeId>> plain_members(const Graph& plain, const Graph& fused) {
  const auto named = values_by_name(plain);
  const auto twin = [&](const Graph& graph, const Node& node) {
    return plain.values[named.at(graph.values[defined_values(node).front()].name)].producer;
  };
  NodeId unnamed = kNone;  // Nodes without a result keep their order.
  std::vector<std::vector<NodeId>> members;
  for (const Node& node : fused.nodes) {
    std::vector<NodeId>& own = members.emplace_back();
    if (defined_values(node).empty()) {
      while (!defined_values(plain.nodes.at(++unnamed)).empty()) continue;
      own.push_back(unnamed);
    } else if (node.op != ops::kFused || plain.nodes[twin(fused, node)].op == ops::kFused) {
      own.push_back(twin(fused, node));
    } else {
      for (const Node& inner : node.body->graph.nodes) {
        const NodeId member = twin(node.body->graph, inner);
        if (!plain.is_view(member)) own.push_back(member);
      }
    }
  }
  return members;
}

}  // namespace lowtide
