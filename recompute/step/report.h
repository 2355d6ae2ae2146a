#pragma once

#include <optional>
#include <string>
#include <vector>

#include "recompute/plans/plan_table.h"
#include "recompute/step/step_planner.h"

namespace lowtide {

struct RecomputedNode {
  std::string module, op, origin;
};

// What memory_report() says of one call's plan.
struct StepReport {
  std::optional<Bytes> budget;
  Bytes predicted_peak = 0;
  Bytes unoptimized_peak = 0;
  double predicted_seconds = 0;
  int recomputed_ops = 0;  // Runs, so a node that is rebuilt twice counts twice.
  int recomputed_python_ops = 0;
  int chunked_regions = 0;
  int fused_kernels = 0;
  std::vector<RecomputedNode> recomputed;  // In forward order.
  std::vector<PlanRow> table;
  std::vector<std::string> streamed;   // The labels of the weights whose home is the host.
  std::vector<std::string> unchunked;  // See StepPlanner::unchunked().

  // Adds the counts and lists of a later segment.
  void append(const StepReport& segment);
};

// The counts and lists. The memory and the time are left to the caller.
StepReport describe(const PlannedCall& call, const Bindings& sizes);

// The labels of the weights that a call streams, and the bytes that it fetches of them.
std::vector<std::string> streamed_weights(const Graph& graph, const Usage& usage);
Bytes streamed_bytes(const PlannedCall& call, const Bindings& sizes);

// The peak and the time of a call, for the sizes and the usage that it turned out to have.
Bytes peak_as_used(const StepPlanner& planner, const PlannedCall& call, const Request& actual);
double seconds_as_used(const StepPlanner& planner, const PlannedCall& call, const Request& actual);

}  // namespace lowtide
