#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "recompute/plans/plan.h"
#include "recompute/select/activations.h"
#include "recompute/select/candidates.h"

namespace lowtide {

// One occurrence of what an id or a rule names.
struct Match {
  std::vector<NodeId> nodes;    // The forward nodes whose results it decides.
  std::vector<ValueId> narrow;  // For a compromise, what is kept in their place.
  ScopeId call = kNone;         // Set if it is the whole of one module call.
};

// The occurrences of a cluster id, in forward order. They are the first of these that is not empty:
//  1. the candidates with this very id, so that a row of the plan table selects just that row;
//  2. the candidates that mean the same, whatever their fusions, views and order of branches, and
//     their casts too if the id has none;
//  3. the candidates that end in the id's last op and have its other ops upstream of that.
// A compromise falls back on full recomputation if the id has no occurrence with a compromise.
std::vector<Match> match_cluster(const Activations& activations,
                                 std::span<const Candidate> candidates, std::string_view id,
                                 Strategy strategy);

// Whether one of ONNX Runtime's op names describes `operation`. "Gelu" describes a BiasGelu.
bool is_named(const Operation& operation, std::string_view name);

}  // namespace lowtide
