#pragma once

#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Finds the half-precision matrix products on CUDA that an unaligned size keeps off the fast
// kernels, where padding costs less than it saves. It changes the order of sums.
std::vector<Record> find_padding(const Graph& graph);

}  // namespace lowtide
