#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "core/ir/expr.h"

namespace lowtide {

// Runs one call's forward pass again under PyTorch's own autograd. It serves the backward passes
// that the runtime cannot do: those that are differentiated or batched, and those in which the
// gradient of a lazy output is watched. The host provides it.
class EagerReplay {
 public:
  // One backward over the replayed call. Inputs and outputs are numbered as in the captured graph.
  class Pass {
   public:
    Pass() = default;
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    virtual ~Pass() = default;

    virtual void deliver(int output, const at::Tensor& tangent) = 0;
    // What has reached it from the tangents so far, since it was last asked for. May be undefined.
    virtual at::Tensor take(bool is_output, int index) = 0;
    // The replay's own tensors for the call's outputs.
    virtual std::vector<at::Tensor> outputs() = 0;
  };

  EagerReplay() = default;
  EagerReplay(const EagerReplay&) = delete;
  EagerReplay& operator=(const EagerReplay&) = delete;
  virtual ~EagerReplay() = default;

  // The call is about to write to the inputs that it updates. Its budget has `spare` bytes left.
  virtual void before_updates(Bytes spare) = 0;
  // Backward has reached the call while it is suspended. This must resume it.
  virtual void restore() = 0;
  // Gradients are wanted for these. They stop at the outputs, whose tangents then bring them back.
  virtual std::unique_ptr<Pass> start(const std::vector<int>& inputs,
                                      const std::vector<int>& outputs) = 0;
};

}  // namespace lowtide
