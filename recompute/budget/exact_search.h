#pragma once

#include <optional>
#include <vector>

#include "recompute/budget/problem.h"

namespace lowtide::budget {

// For every peak that can be reached, the fastest sequence: time rises and peak falls. Considers
// every order and any number of repeats. Gives nothing if the problem is too large for that.
std::optional<std::vector<Sequence>> search_exactly(const Model& model, Effort& effort);

}  // namespace lowtide::budget
