#pragma once

#include <string>
#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/schedule.h"

namespace lowtide {

struct Activations;
struct Candidate;

// All the recomputable subgraphs that share one cluster id and strategy.
struct PlanRow {
  std::string config;  // Can be pasted into a plan: "BiasGelu+:1:-1".
  int frequency = 0;   // How many there are.
  int applied = 0;     // How many of them the schedule recomputes.
  bool on = false;     // `applied` is not zero.
  // What recomputing all of them takes from the memory held between forward and backward.
  Bytes saved_bytes = 0;
  std::string saved_symbolic;  // The same, over the labels of the graph's symbols.
  bool operator==(const PlanRow&) const = default;
};

// Largest saving first. `schedule` is any valid one; symbols missing from `sizes` are completed.
std::vector<PlanRow> plan_table(const Graph& graph, const Schedule& schedule,
                                const Bindings& sizes);
// The same, for a caller that has analysed the graph already.
std::vector<PlanRow> plan_table(const Activations& activations,
                                const std::vector<Candidate>& candidates, const Schedule& schedule,
                                const Bindings& sizes);

std::string format_plan_table(const std::vector<PlanRow>& rows);

}  // namespace lowtide
