#pragma once

#include <cstdint>
#include <vector>

namespace lowtide {

class Frame;
class StepGraphs;
struct Stretches;

// Lets replays stand for steps in one forward or backward pass.
class GraphPass {
 public:
  // Comes before the frame is filled. `graphs` may be null; `selection` is null for forward.
  GraphPass(StepGraphs* graphs, Frame& frame, const std::vector<bool>* selection = nullptr);

  // If true, the step's results are in the frame and its operands are read: it must not run.
  // `done` is by step, for a pass whose steps may be put off.
  bool stands_for(int step, const std::vector<bool>* done = nullptr) {
    return stretches_ != nullptr && take(step, done);
  }

 private:
  enum class State : std::uint8_t { kUnreached, kReplayed, kRunByKernels };

  bool take(int step, const std::vector<bool>* done);
  bool replay(int index, int step, const std::vector<bool>* done);

  StepGraphs* graphs_;
  Frame& frame_;
  const Stretches* stretches_;
  std::vector<State> states_;  // By stretch.
};

}  // namespace lowtide
