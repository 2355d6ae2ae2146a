#pragma once

#include <string>
#include <vector>

#include "core/onnx/saved_graph.h"
#include "recompute/plans/plan_table.h"
#include "recompute/step/memory_budget.h"
#include "recompute/step/pipeline.h"

namespace lowtide {

struct Reoptimized {
  SavedGraph saved;  // The same graph and weights, with the new decisions.
  Graph optimized;   // What those give.
  Bytes predicted_peak = 0;
  Bytes unoptimized_peak = 0;
  std::vector<PlanRow> table;
  std::vector<std::string> warnings;
};

// Decides anew for a saved graph, at its saved sizes, and keeps its assignment to providers. It
// runs no op: a node has the cost that the file gives it, or else an estimate. Throws BudgetError.
Reoptimized reoptimize(SavedGraph saved, PipelineOptions options, MemoryBudget budget = {});

}  // namespace lowtide
