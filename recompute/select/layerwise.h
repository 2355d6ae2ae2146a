#pragma once

#include <span>
#include <vector>

#include "recompute/select/activations.h"
#include "recompute/select/candidates.h"
#include "recompute/select/constraints.h"

namespace lowtide {

// The demands of a level, by value.
//  0: none.
//  1: keep what enters or leaves a layer, and recompute all else inside it. Outside the layers,
//     recompute what light ops can rebuild from tensors that are held anyway.
//  2: also keep a narrow tensor in place of the wider ones that light ops make from it.
std::vector<Demand> layerwise_demands(const Activations& activations,
                                      std::span<const Candidate> candidates, int level);

}  // namespace lowtide
