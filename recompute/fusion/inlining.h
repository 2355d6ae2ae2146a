#pragma once

#include <vector>

#include "recompute/fusion/grouping.h"

namespace lowtide::fusion {

// Adds to each backward group the forward nodes that it had better run again than read the results
// of. A recomputation inside a kernel moves no memory, so the choice is a minimum cut through the
// temporaries of the forward kernels, by the bytes written, read and held.
// `allowed` is by node: it may be recomputed. `forward` are the groups without stashing.
void inline_recomputation(const Graph& graph, const std::vector<Group>& forward,
                          const std::vector<bool>& allowed, std::vector<Group>& backward);

}  // namespace lowtide::fusion
