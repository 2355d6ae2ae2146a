#pragma once

#include "core/actions/attention/attention_match.h"

namespace lowtide {

// A KernelProbe that asks PyTorch, so that it follows the GPU's generation and sdpa_kernel().
bool has_attention_kernel(AttentionKernel kernel, const Value& query);

}  // namespace lowtide
