#pragma once

#include <functional>
#include <string>
#include <vector>

#include "recompute/step/pipeline.h"

// What a step would take, from its graph alone. Nothing runs, so times come from the assumed
// roofline, and workspaces are those that the nodes declare. The caller holds only the loss.
namespace lowtide {

struct StepForecast {
  Bytes peak = 0;
  double seconds = 0;
};

// PyTorch's own order, with no pass and no operand overwritten.
StepForecast forecast_eager(Graph captured);

// What budgets give, from the smallest that works up. One point is that smallest alone.
std::vector<StepForecast> forecast_curve(Graph captured, const PipelineOptions& options, int points,
                                         const std::function<void()>& poll = {});

struct PlanForecast {
  StepForecast step;
  std::vector<std::pair<std::string, std::string>> recomputed;  // Module paths and ops, in order.
  std::vector<PlanRow> table;
  std::vector<std::string> warnings;
};

// What `options.recompute` selects where there is no budget.
PlanForecast forecast_plan(Graph captured, const PipelineOptions& options);

}  // namespace lowtide
