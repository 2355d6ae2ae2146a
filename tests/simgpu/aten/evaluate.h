#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "tests/simgpu/aten/op_call.h"

// Computes the values of a CUDA op with the CPU's kernels, on the device's memory.
namespace simgpu {

// Hides the ops of this thread from autograd, autocast, dispatch modes and profilers.
class Unobserved {
 private:
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set.remove(c10::DispatchKey::ADInplaceOrView),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard callbacks_;
};

bool can_evaluate(const c10::OperatorHandle& op, const OpCall& call);

// The call with CPU tensors at the addresses of its CUDA tensors. As with a real launch, they do
// not keep that memory from being reused.
OpCall as_launched(OpCall call);

// Runs a launched call, in float32 where it is 16-bit. Writes its outputs and the arguments that it
// changes, and returns its results.
Values evaluate(const c10::OperatorHandle& op, const OpCall& call);

}  // namespace simgpu
