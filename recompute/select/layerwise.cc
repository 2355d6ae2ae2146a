#include "recompute/select/layerwise.h"

#include <algorithm>
#include <utility>

#include "core/schedule/program.h"
#include "recompute/select/layers.h"

namespace lowtide {
namespace {

bool is_light(const Operation& operation) {
  return operation.kind == OpClass::kLight || operation.kind == OpClass::kAllocation;
}

std::vector<int> layer_by_node(const Activations& activations) {
  const std::vector<Layer> layers = find_layers(activations);
  std::vector<int> layer_of(activations.graph.nodes.size(), kNone);
  for (int i = 0; std::cmp_less(i, layers.size()); ++i) {
    std::fill(layer_of.begin() + layers[i].begin, layer_of.begin() + layers[i].end, i);
  }
  return layer_of;
}

void checkpoint_layers(const Activations& activations, const std::vector<int>& layer_of,
                       std::vector<Demand>& demands) {
  for (const Operation& operation : activations.operations) {
    for (const NodeId n : operation.nodes) {
      const auto is_elsewhere = [&](NodeId reader) {
        return activations.graph.nodes[reader].phase == Phase::kForward &&
               layer_of[reader] != layer_of[n];
      };
      for (const ValueId storage : activations.flow.writes[n]) {
        if (std::ranges::any_of(activations.flow.readers[storage], is_elsewhere)) {
          demands[storage] = Demand::kKeep;
        } else if (layer_of[n] != kNone && activations.recomputable(storage)) {
          demands[storage] = Demand::kRecompute;
        }
      }
    }
  }
}

// The runtime copies each small input that only recomputation reads, such as an embedding table.
bool copies_outweigh_results(const Activations& activations, NodeId n) {
  Bytes balance = 0;
  for (const ValueId storage : activations.flow.reads[n]) {
    const Bytes bytes = activations.captured_bytes[storage];
    const bool exposed = activations.graph.is_input(storage) && !activations.stashed[storage];
    if (exposed && bytes <= kSnapshotLimit) balance += bytes;
  }
  for (const ValueId storage : activations.flow.writes[n]) {
    balance -= activations.captured_bytes[storage];
  }
  return balance > 0;
}

void rebuild_light_ops(const Activations& activations, const std::vector<int>& layer_of,
                       std::vector<Demand>& demands) {
  const Graph& graph = activations.graph;
  // Held anyway, or made from such by light ops. The caller may change an argument after the
  // forward call, unless eager's backward reads it too.
  std::vector<bool> at_hand = activations.stashed;
  for (const Input& input : graph.inputs) {
    if (input.kind != InputKind::kArgument) at_hand[input.value] = true;
  }
  for (std::size_t at = 0; at < activations.captured.backward_begin; ++at) {
    const NodeId n = activations.captured.runs[at];
    const bool has_arguments = std::ranges::all_of(
        activations.flow.reads[n], [&](ValueId storage) -> bool { return at_hand[storage]; });
    const bool rebuilds = activations.flow.repeatable[n] && is_light(activations.operation(n)) &&
                          !copies_outweigh_results(activations, n);
    if (layer_of[n] != kNone || !has_arguments ||
        !(rebuilds || graph.nodes[n].op == ops::kSnapshot)) {
      continue;
    }
    for (const ValueId storage : activations.flow.writes[n]) {
      if (demands[storage] != Demand::kFree) continue;
      at_hand[storage] = true;
      if (rebuilds && activations.stashed[storage] && !graph.values[storage].shape.empty()) {
        demands[storage] = Demand::kRecompute;
      }
    }
  }
}

void compromise(const Activations& activations, std::span<const Candidate> candidates,
                std::vector<Demand>& demands) {
  const auto recomputed = [&](ValueId storage) { return demands[storage] == Demand::kRecompute; };
  const auto light = [&](int o) { return is_light(activations.operations[o]); };
  for (const Candidate& candidate : candidates) {
    // Starting from a recomputed tensor would tie one layer's recomputation to the next one's.
    if (candidate.strategy != Strategy::kCompromise ||
        std::ranges::any_of(candidate.dropped, recomputed) ||
        std::ranges::any_of(candidate.sources, recomputed) ||
        !std::ranges::all_of(candidate.operations, light)) {
      continue;
    }
    for (const ValueId storage : candidate.dropped) demands[storage] = Demand::kRecompute;
    for (const ValueId storage : candidate.narrow) demands[storage] = Demand::kKeep;
  }
}

}  // namespace

std::vector<Demand> layerwise_demands(const Activations& activations,
                                      std::span<const Candidate> candidates, int level) {
  std::vector<Demand> demands(activations.graph.values.size(), Demand::kFree);
  if (level == 0) return demands;
  const std::vector<int> layer_of = layer_by_node(activations);
  checkpoint_layers(activations, layer_of, demands);
  rebuild_light_ops(activations, layer_of, demands);
  if (level > 1) compromise(activations, candidates, demands);
  return demands;
}

}  // namespace lowtide
