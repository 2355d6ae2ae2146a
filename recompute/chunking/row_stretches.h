#pragma once

#include <set>
#include <string>
#include <vector>

#include "core/ir/dataflow.h"
#include "recompute/chunking/regions.h"

namespace lowtide {

// The row-wise stretches of a context that is long or may become so, with their backward nodes:
// norms, projections and adapters, whether or not they widen the rows. Each holds an MLP of
// `others` whole or not at all, has no node of a head, and hides none of the `kept` storages.
std::vector<WideRegion> find_row_stretches(const Graph& graph, const Dataflow& flow,
                                           const std::vector<WideRegion>& others,
                                           const std::set<std::string>& kept);

}  // namespace lowtide
