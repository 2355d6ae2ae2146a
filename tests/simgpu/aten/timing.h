#pragma once

#include "tests/simgpu/aten/op_call.h"

namespace simgpu {

// A roofline with an H200's rates. It shows wasted arithmetic and traffic, and never a slow kernel.
double modelled_seconds(const OpCall& call);

}  // namespace simgpu
