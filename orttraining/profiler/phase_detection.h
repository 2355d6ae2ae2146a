#pragma once

#include <cstdint>

#include "orttraining/profiler/phase.h"

namespace lowtide {

// The phase of this thread's work: the innermost PhaseScope's; else optimizer inside a step that
// an OptimizerStepDetector has seen; else backward inside the autograd engine; else forward.
RunPhase current_phase();

// While it lives, current_phase() knows when a thread is in the step() of a torch.optim.Optimizer.
class OptimizerStepDetector {
 public:
  OptimizerStepDetector();
  ~OptimizerStepDetector();
  OptimizerStepDetector(const OptimizerStepDetector&) = delete;
  OptimizerStepDetector& operator=(const OptimizerStepDetector&) = delete;

 private:
  std::uint64_t callback_;
};

}  // namespace lowtide
