#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Its record names one node. The parameter "sizes" holds the letters of those to pad: m, k or n.
inline constexpr std::string_view kPadProductAction = "pad_product";
// In elements. Tensor cores read rows in units of 16 bytes.
inline constexpr std::int64_t kProductAlignment = 8;

// [m, k] times [k, n].
struct MatrixProduct {
  ValueId bias = kNone, left = kNone, right = kNone;
  std::array<Expr, 3> sizes;  // m, k and n.
};

// Set for `mm`, and for `addmm` with a vector.
std::optional<MatrixProduct> as_matrix_product(const Graph& graph, NodeId node);

// Its first dimension, and not its second, lies along memory.
bool is_column_major(const Value& matrix);

// Extends the operands with zeros, and cuts the result back. Products share a padded operand.
void pad_product(Graph& graph, std::span<const Record> records,
                 std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
