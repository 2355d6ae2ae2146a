#pragma once

#include <cstdint>
#include <string_view>

#include "orttraining/profiler/phase.h"

namespace lowtide {

// The phase of this thread's work: the innermost PhaseScope's; else optimizer inside a step that
// an OptimizerStepDetector has seen; else backward inside the autograd engine; else forward.
RunPhase current_phase();

// PyTorch puts every optimizer's step() in a record_function of such a name. Unlike a step's post
// hook, its end is reached when the step raises too.
inline bool is_optimizer_step(std::string_view range_name) {
  return range_name.starts_with("Optimizer.step#");
}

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
