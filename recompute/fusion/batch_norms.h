#pragma once

#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Finds cuDNN's batch norms whose result goes to an op that could share their kernel. The others
// would gain nothing, and stay cuDNN's.
std::vector<Record> find_fusable_batch_norms(const Graph& graph);

}  // namespace lowtide
