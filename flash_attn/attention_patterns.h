#pragma once

#include <functional>
#include <vector>

#include "core/actions/attention/attention_match.h"
#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Whether the device of `query` has the kernel for that dtype and width, and the user allows it.
using KernelProbe = std::function<bool(AttentionKernel kernel, const Value& query)>;

// Finds attention that is written as product, scale, mask, softmax and product, with its backward,
// where a fused kernel gives the same up to rounding. Without a probe, only the CPU has one.
std::vector<Record> find_attention(const Graph& graph, const KernelProbe& probe);

// Finds the fused kernels whose mask hides the later keys and nothing else.
std::vector<Record> find_causal_masks(const Graph& graph);

}  // namespace lowtide
