#pragma once

#include <unordered_map>

#include "core/ir/graph.h"

namespace lowtide {

// What one run of a node took.
struct Measurement {
  double seconds = 0;
  Bytes scratch = 0;  // On the planned device, beside its results.
};

using Measurements = std::unordered_map<NodeId, Measurement>;

}  // namespace lowtide
