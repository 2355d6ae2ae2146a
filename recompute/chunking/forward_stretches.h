#pragma once

#include <vector>

#include "core/ir/dataflow.h"

namespace lowtide {

// What other regions ask of a stretch.
struct StretchLimits {
  std::vector<bool> is_taken;  // By node: it may not join one.
  std::vector<bool> is_wide;   // By storage: none may end there.
};

// Divides the forward nodes that treat these rows independently into connected stretches, each in
// the graph's order and with a matrix product. One ends where an op needs all the rows, and between
// two products where a single tensor carries everything, as a residual stream does. Backward can
// then have one stretch's results again without running the stretch before it.
std::vector<std::vector<NodeId>> forward_stretches(const Graph& graph, const Dataflow& flow,
                                                   const Expr& rows, const StretchLimits& limits);

}  // namespace lowtide
