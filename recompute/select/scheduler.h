#pragma once

#include <vector>

#include "core/schedule/schedule.h"
#include "recompute/select/activations.h"
#include "recompute/select/constraints.h"

namespace lowtide {

// Whether schedule_recomputation() rebuilds a storage for whoever needs it in backward. A free one
// goes as in eager: it is held if eager stashes it, and otherwise it is not.
bool is_dropped(const Activations& activations, const std::vector<Demand>& demands,
                ValueId storage);

// Eager's order, with each dropped storage rebuilt just before backward first needs it. A node runs
// again at most once, and all later readers share that run. `demands` is by value.
Schedule schedule_recomputation(const Activations& activations, const std::vector<Demand>& demands);

}  // namespace lowtide
