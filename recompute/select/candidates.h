#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "recompute/plans/plan.h"
#include "recompute/select/activations.h"

namespace lowtide {

// As in ONNX Runtime, a longer subgraph is no candidate. A rule can still have it recomputed.
inline constexpr std::size_t kMaxCandidateOperations = 50;

// The stashed results of one operation, with the subgraph that rebuilds them from what is held
// anyway: inputs and other stashed storages.
struct Candidate {
  std::string id;  // The names of `operations`, each followed by "+".
  Strategy strategy = Strategy::kRecompute;
  std::vector<int> operations;   // Ascending. The last one makes `dropped`.
  std::vector<ValueId> dropped;  // No longer held.
  std::vector<ValueId> sources;  // The inputs and stashed storages that it starts from.
  // Newly held: results that cannot be recomputed, and `narrow`.
  std::vector<ValueId> kept;
  std::vector<ValueId> narrow;  // For a compromise, the inputs of the widening casts it stops at.
};

// Those that save memory at the sizes of capture, in forward order. An operation has at most one of
// each strategy.
std::vector<Candidate> find_candidates(const Activations& activations);

}  // namespace lowtide
