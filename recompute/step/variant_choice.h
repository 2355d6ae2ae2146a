#pragma once

#include <cstddef>
#include <functional>

#include "recompute/step/variant_planner.h"

namespace lowtide {

// The variants that may serve one request: the whole graph, then ever smaller chunks. Making one
// and measuring it both take time, so each happens when the function is first called for it.
struct Candidates {
  std::size_t count = 1;
  // So many after the first chunk only a large head. That can save time as well as memory, since
  // rows stay in the cache and ignored ones are skipped.
  std::size_t large_heads = 0;
  std::function<const Variant&(std::size_t)> variant;
  std::function<VariantPlanner&(std::size_t)> planner;
};

// The fastest that meets the goal, and of near equals the one with the fewest chunks. If none
// does, the smallest. `spare` is as in VariantPlanner::search().
PlannedCall choose_variant(const Candidates& candidates, const Request& request, Goal goal,
                           Bytes spare = 0);

// What the caller then does with the rows of a lazy output is not in the plan, nor in its time.
bool leaves_work_to_caller(const Variant& variant, const Request& request);

}  // namespace lowtide
