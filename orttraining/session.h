#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/program.h"
#include "core/simulate.h"
#include "orttraining/host.h"
#include "recompute/memory_optimizer.h"

namespace lowtide {

struct Executable;

struct RecomputedNode {
  std::string module, op, origin;
};

// About the plan of the latest call.
struct SessionReport {
  Bytes predicted_peak = 0;
  Bytes unoptimized_peak = 0;
  int recomputed_ops = 0;  // Runs, so a node that is rebuilt twice counts twice.
  int recomputed_python_ops = 0;
  std::vector<RecomputedNode> recomputed;  // In forward order.
  std::vector<PlanRow> table;
};

// Takes one captured graph through the pipeline, and runs its calls.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(Graph graph, RecomputeOptions options, std::shared_ptr<Host> host);

  // The outputs carry autograd history; their backward runs in the runtime too.
  std::vector<at::Tensor> forward(const std::vector<c10::IValue>& inputs);

  [[nodiscard]] SessionReport report() const;
  [[nodiscard]] Plan plan() const;
  [[nodiscard]] const Graph& graph() const;
  // What planning had to say since this was last asked.
  std::vector<std::string> take_warnings();

 private:
  std::shared_ptr<const Executable> executable_;
  RecomputeOptions options_;

  mutable std::mutex mutex_;  // Backward reports its usage from the engine's threads.
  Schedule schedule_;
  std::shared_ptr<const Program> program_;
  Bindings sizes_;
  Usage usage_;
  std::vector<std::string> warnings_;
};

}  // namespace lowtide
