#pragma once

#include <vector>

#include "core/ir/expr.h"
#include "core/memory/link.h"

namespace lowtide {

// What each node of a graph costs at one set of sizes. Both vectors are by node.
struct CostTable {
  std::vector<double> seconds;
  std::vector<Bytes>
      scratch;  // Taken on the planned device while the node runs, beside its results.
  Link link;
  bool has_arena = false;  // Peaks are those of plan_arena(), which the allocator reserves.
};

}  // namespace lowtide
