#pragma once

#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/schedule.h"
#include "recompute/fusion/fuser.h"
#include "recompute/select/memory_optimizer.h"

// A plan speaks of plain nodes. These carry what it asks for over to the fused graph, and back.
namespace lowtide {

// With a budget, kernels may also recompute what the plan leaves open.
FusionLimits limits_from(const Graph& plain, const RecomputeResult& asked, bool has_budget);

// `asked`, with a schedule and demands for the fused graph.
RecomputeResult carried_over(const Graph& plain, const Graph& fused, RecomputeResult asked);

// By node of `fused`: the plain nodes that it runs, without views.
std::vector<std::vector<NodeId>> plain_members(const Graph& plain, const Graph& fused);

}  // namespace lowtide
