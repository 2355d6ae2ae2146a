#include "recompute/select/candidates.h"

#include <optional>
#include <set>
#include <unordered_set>
#include <utility>

namespace lowtide {
namespace {

bool is_widening_cast(const Activations& activations, NodeId n) {
  const Dataflow& flow = activations.flow;
  if (activations.operation(n).name != names::kCast || flow.reads[n].size() != 1 ||
      flow.writes[n].size() != 1) {
    return false;
  }
  const std::vector<Value>& values = activations.graph.values;
  return element_bytes(values[flow.reads[n][0]].dtype) <
         element_bytes(values[flow.writes[n][0]].dtype);
}

// Searches from the stashed results of `head` toward the inputs.
std::optional<Candidate> search(const Activations& activations, int head, Strategy strategy) {
  Candidate candidate{.strategy = strategy};
  std::unordered_set<ValueId> seen;
  std::vector<NodeId> pending;
  for (const NodeId n : activations.operations[head].nodes) {
    for (const ValueId storage : activations.flow.writes[n]) {
      if (!activations.stashed[storage] || !activations.recomputable(storage)) continue;
      candidate.dropped.push_back(storage);
      seen.insert(storage);
      pending.push_back(n);
    }
  }
  std::set<int> operations;
  while (!pending.empty()) {
    const NodeId n = pending.back();
    pending.pop_back();
    operations.insert(activations.operation_of[n]);
    if (operations.size() > kMaxCandidateOperations) return std::nullopt;
    for (const ValueId storage : activations.flow.reads[n]) {
      if (!seen.insert(storage).second) continue;
      if (activations.graph.is_input(storage) || activations.stashed[storage]) {
        candidate.sources.push_back(storage);
      } else if (!activations.recomputable(storage)) {
        candidate.kept.push_back(storage);
      } else if (strategy == Strategy::kCompromise && is_widening_cast(activations, n)) {
        candidate.kept.push_back(storage);
        candidate.narrow.push_back(storage);
      } else {
        pending.push_back(activations.producer(storage));
      }
    }
  }
  candidate.operations.assign(operations.begin(), operations.end());
  for (const int o : operations) candidate.id += activations.operations[o].name + '+';
  return candidate;
}

bool saves_memory(const Activations& activations, const Candidate& candidate) {
  Bytes saved = 0;
  for (const ValueId storage : candidate.dropped) saved += activations.captured_bytes[storage];
  for (const ValueId storage : candidate.kept) saved -= activations.captured_bytes[storage];
  return saved > 0;
}

}  // namespace

std::vector<Candidate> find_candidates(const Activations& activations) {
  std::vector<Candidate> candidates;
  for (int head = 0; std::cmp_less(head, activations.operations.size()); ++head) {
    for (const Strategy strategy : {Strategy::kRecompute, Strategy::kCompromise}) {
      std::optional<Candidate> candidate = search(activations, head, strategy);
      if (candidate && (strategy == Strategy::kRecompute || !candidate->narrow.empty()) &&
          saves_memory(activations, *candidate)) {
        candidates.push_back(std::move(*candidate));
      }
    }
  }
  return candidates;
}

}  // namespace lowtide
