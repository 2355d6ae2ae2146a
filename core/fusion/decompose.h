#pragma once

#include <span>

#include "core/fusion/formula.h"
#include "core/fusion/partition.h"
#include "core/fusion/size_trace.h"

namespace lowtide::fusion {

// There is a rule for the node's op. Whether it takes the arguments shows only in decompose().
bool has_rule(const Node& node);

// Each node's result is rounded to its type, as in eager PyTorch. `strides` are those that the
// operands really have; if it is empty, the graph's. Throws Unfusable.
Formula decompose(const Graph& graph, const Partition& partition, const Evaluator& sizes,
                  std::span<const Sizes> strides = {});

}  // namespace lowtide::fusion
