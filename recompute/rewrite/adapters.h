#pragma once

#include <functional>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"
#include "flash_attn/attention_patterns.h"

// The work around a low-rank adapter's two thin products moves more bytes than they do. Each of
// these passes reads the graph that the one before it leaves.
namespace lowtide {

// Casts to float32 and straight back, as autocast makes of a float32 adapter's input.
std::vector<Record> find_cast_round_trips(const Graph& graph);
// Scales of a wide tensor that only thin products read, whose results are far smaller.
std::vector<Record> find_adapter_scales(const Graph& graph);
// On CUDA, the products of a float32 adapter beside a bfloat16 layer.
std::vector<Record> find_full_adapters(const Graph& graph, const KernelProbe& has_attention_kernel);
// Sums of an adapter's result and a layer's, in either pass.
std::vector<Record> find_adapter_sums(const Graph& graph);

using Pass = std::function<std::vector<Record>(const Graph&)>;
std::vector<Pass> adapter_passes(const KernelProbe& has_attention_kernel);

}  // namespace lowtide
