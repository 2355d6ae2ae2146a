#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "recompute/plans/plan.h"
#include "recompute/select/activations.h"
#include "recompute/select/candidates.h"

namespace lowtide {

enum class Demand : std::uint8_t {
  kFree,  // The planner decides.
  // Held from the forward pass if backward or a recomputation reads it. It is never recomputed for
  // its own sake, though its producer may run again for another of its results.
  kKeep,
  kRecompute,  // Never held from the forward pass.
  kOffload,    // As kKeep, but held in host memory where there is a link.
};

inline bool is_kept(Demand demand) {
  return demand == Demand::kKeep || demand == Demand::kOffload;
}

// What a plan demands of a graph, apart from any schedule.
struct Constraints {
  // By value. Only a storage that Activations::recomputable() accepts is ever kRecompute.
  std::vector<Demand> demands;
  std::vector<std::string> warnings;  // Each id or rule that could not be followed.
};

// Applies the plan's level, then its ids or rules in order. Its explicit schedule plays no part.
Constraints resolve_constraints(const Activations& activations,
                                std::span<const Candidate> candidates, const Plan& plan);

}  // namespace lowtide
