#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "orttraining/call.h"

namespace lowtide {

// How a backward over one call went.
struct BackwardOutcome {
  bool out_of_memory = false;      // If set, nothing else is.
  std::vector<bool> seeded, held;  // By output: it got a gradient; the caller still held it.
  Measurements measurements;
  Bytes spilled = 0;  // It ran out of memory, and went on by moving this much to the host.
};

using BackwardObserver = std::function<void(BackwardOutcome)>;

// Gives the call's outputs their autograd history, copies updates into their inputs, and returns
// the other outputs.
//
// Each output and each gradient gets an autograd node of its own, joined only where a gradient
// really flows. So the engine accumulates a gradient and fires its hooks as soon as the schedule
// has finished it, and never visits a weight that the loss does not depend on.
std::vector<at::Tensor> attach_to_autograd(std::unique_ptr<Call> call,
                                           const std::vector<c10::IValue>& inputs,
                                           BackwardObserver observer);

// `output` with its own history, but known to autograd as a view of `base`, whose memory it shares.
// Changing either in place then changes the history of both, as in eager.
at::Tensor as_view_of(const at::Tensor& output, const at::Tensor& base);

}  // namespace lowtide
