#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/ir/expr.h"

// The budget planner on a recorded step, which has storages and measured times but no graph.
namespace lowtide::budget {

struct TraceNode {
  std::vector<int> reads, writes;  // Storages.
  double seconds = 0;
  Bytes scratch = 0;
  bool backward = false;  // As in a graph, only forward nodes run again.
  bool random = false;    // These first run in their recorded order.
};

struct Trace {
  std::vector<Bytes> bytes;  // By storage.
  std::vector<int> inputs;   // They exist before the step, and cost nothing.
  std::vector<int> outputs;  // They are live at its end.
  std::vector<TraceNode> nodes;
};

struct TracePlan {
  std::vector<int> schedule;  // Nodes; one that appears again is recomputed.
  Bytes peak = 0;
};

// Without a budget, gives the smallest plan. Throws BudgetError if the budget is below that, and
// Error for a malformed trace.
TracePlan plan_trace(const Trace& trace, std::optional<Bytes> budget,
                     std::function<void()> poll = {});

}  // namespace lowtide::budget
