#pragma once

#include <vector>

#include "core/actions/chunk/chunk_rows.h"
#include "core/ir/graph.h"

// Along which dimensions an op can run on one block of its operands after another.
namespace lowtide {

// Each entry is the dimension that is cut into blocks, or kShared, or for a result kSummed.
struct AxisUse {
  std::vector<RowAxis> operands;
  std::vector<RowAxis> results;  // As defined_values() lists them.
};

// Every way that is known. It covers views too.
std::vector<AxisUse> axis_uses(const Graph& graph, const Node& node);

// The positions of the arguments of a fused attention kernel, or of its backward.
struct FusedAttention {
  std::string_view op;
  int key, mask, dropout, is_causal;  // `mask` is kNone if it takes none.
  std::vector<int> per_query;         // Beside the mask.
  int query_count = kNone;
  std::int64_t statistics_unit = 1;  // Its second result is padded to a multiple of this.
};

// Null unless the node is such a kernel, without dropout and as the model called it.
const FusedAttention* plain_attention(const Node& node);
// The same, if it has a mask and is not causal besides.
const FusedAttention* masked_attention(const Node& node);

}  // namespace lowtide
