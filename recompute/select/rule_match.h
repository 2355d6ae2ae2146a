#pragma once

#include <span>
#include <vector>

#include "recompute/ort/cluster_match.h"
#include "recompute/plans/plan.h"
#include "recompute/select/activations.h"
#include "recompute/select/candidates.h"

namespace lowtide {

// All that `rule` matches, in forward order, whatever its `occurrences` say. One match is a module
// call if the rule names only modules. Otherwise it is what its name denotes: a call for an origin,
// an operation for ONNX Runtime's name, and a node for an ATen name or a PythonOp.
std::vector<Match> match_rule(const Activations& activations, std::span<const Candidate> candidates,
                              const Rule& rule);

// An index that is out of range selects nothing.
std::vector<Match> select_occurrences(std::vector<Match> matches, const Occurrences& occurrences);

}  // namespace lowtide
