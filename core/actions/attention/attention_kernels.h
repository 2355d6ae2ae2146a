#pragma once

#include <array>
#include <vector>

#include "core/actions/attention/attention_match.h"
#include "core/actions/node_builder.h"

// The nodes of PyTorch's fused attention kernels, without dropout.
namespace lowtide {

// Tensors are [batch, heads, length, width], with their last dimension along memory.
struct AttentionCall {
  AttentionKernel kernel = AttentionKernel::kCpuFlash;
  ValueId query = kNone, key = kNone, value = kNone;
  ValueId bias = kNone;  // From kernel_bias().
  bool causal = false;
  double scale = 1;
  AttentionFormula formula;
};

// The formula works in at most this many times the bytes of the queries, unless the fewest rows of
// one head that it takes at a time need more.
inline constexpr int kFormulaWorkspaceShare = 2, kFewestFormulaRows = 16;
// For each key and each of those rows, and for each element of a key or a value.
inline constexpr std::int64_t kFormulaScoreCopies = 4, kFormulaOperandCopies = 3;

// A contiguous additive mask of four dimensions, as the kernel takes it for scores of that shape.
ValueId kernel_bias(NodeBuilder& build, AttentionKernel kernel, ValueId bias,
                    const std::vector<Expr>& scores);

// Gives the output, and then what the backward kernel needs.
std::vector<ValueId> add_attention(NodeBuilder& build, const AttentionCall& call);

// Gives the gradients of the query, the key and the value.
std::array<ValueId, 3> add_attention_backward(NodeBuilder& build, const AttentionCall& call,
                                              const std::vector<ValueId>& saved, ValueId gradient);

}  // namespace lowtide
