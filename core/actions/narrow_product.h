#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/actions/fold_products.h"

namespace lowtide {

// Runs a float32 `mm` on bfloat16 factors, so that a wide matrix is never held in float32. A thin
// factor becomes two: its rounded value, and what the rounding took. That keeps 16 of its bits.
//
// Its record names the product. If that is all, one factor is a widened bfloat16 matrix, which is
// read as it was. Otherwise it also names the cast to bfloat16 in which the product's result ends.
inline constexpr std::string_view kNarrowProductAction = "narrow_product";

struct WidenedFactor {
  int position = 0;          // Among the factors.
  ValueId original = kNone;  // Contiguous.
};

// bfloat16(base + scale * product), where nothing else reads the steps between.
struct RoundedResult {
  NodeId product = kNone;
  ValueId base = kNone;  // In bfloat16. There may be none.
  Expr scale = 1;
};

std::optional<WidenedFactor> widened_factor(const Graph& graph, const ProductPatterns& patterns,
                                            NodeId product);
std::optional<RoundedResult> rounded_result(const Graph& graph, const ProductPatterns& patterns,
                                            NodeId cast);

void narrow_product(Graph& graph, std::span<const Record> records,
                    std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
