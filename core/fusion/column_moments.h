#pragma once

#include <optional>

#include "core/fusion/loop_program.h"

namespace lowtide::fusion {

// If `first` only sums some values down its columns, and `second` only sums their squared distances
// from that mean, the one loop that a GPU runs for both. Its three column stores are for a geometry
// that `merges_moments`: each row is a set with the value as its mean, no spread and a count of 1.
std::optional<Loop> joined_moments(const Loop& first, const Loop& second);

}  // namespace lowtide::fusion
