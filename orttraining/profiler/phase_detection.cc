#include "orttraining/profiler/phase_detection.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace lowtide {
namespace {

thread_local int open_optimizer_steps = 0;

at::RecordFunctionCallback around_optimizer_steps() {
  return at::RecordFunctionCallback(
             [](const at::RecordFunction& range) -> std::unique_ptr<at::ObserverContext> {
               if (is_optimizer_step(range.name())) ++open_optimizer_steps;
               return nullptr;
             },
             [](const at::RecordFunction& range, at::ObserverContext*) {
               if (is_optimizer_step(range.name())) --open_optimizer_steps;
             })
      .scopes({at::RecordScope::USER_SCOPE});
}

}  // namespace

RunPhase current_phase() {
  if (const auto declared = PhaseScope::current()) return *declared;
  if (open_optimizer_steps > 0) return RunPhase::kOptimizer;
  const bool in_engine = torch::autograd::get_current_graph_task_id() != -1;
  return in_engine ? RunPhase::kBackward : RunPhase::kForward;
}

OptimizerStepDetector::OptimizerStepDetector()
    : callback_(at::addGlobalCallback(around_optimizer_steps())) {}

OptimizerStepDetector::~OptimizerStepDetector() {
  at::removeCallback(callback_);
}

}  // namespace lowtide
