#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <vector>

#include "core/schedule/measurement.h"
#include "orttraining/executor/executable.h"

namespace lowtide {

// Runs each distinct op of the graph alone, on the real inputs and on invented activations, and
// measures its time and workspace. That takes no more memory than the op does in a step, and
// changes no input or generator. Results are remembered for the process, so equal graphs get equal
// plans.
//
// Ops that invented data could harm are left out: see Executable::Op::can_run_alone.
Measurements measure_ops(const Executable& executable, const Bindings& sizes,
                         const std::vector<c10::IValue>& inputs, const std::function<void()>& poll);

// With torch.backends.cudnn.benchmark, cuDNN tries its algorithms once for each convolution, size
// and thread, in whatever memory is free. In a step that would happen at its peak.
bool searches_convolutions(const Executable& executable);
// Has those searches made now, on this thread and on autograd's, and remembers what they chose for
// measure_ops(). False if there was none to make. It waits for autograd's thread, so hold no lock
// that backward takes.
bool search_convolutions(const Executable& executable, const Bindings& sizes,
                         const std::vector<c10::IValue>& inputs);

}  // namespace lowtide
