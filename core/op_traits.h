#pragma once

#include <string_view>

namespace lowtide {

// "aten.topk" for "aten.topk.default".
std::string_view without_overload(std::string_view op);

// The op picks among its elements. A last-bit difference in a recomputed argument could change the
// pick, and with it the path of the gradient, so its results are kept.
bool is_discrete_choice(std::string_view op);

// The op talks to other processes: it runs once, and in the captured order.
bool is_collective(std::string_view op);

// The overload of a pointwise op that takes an `out` tensor, where that may be one of its operands
// and the bits are the same. Empty for every other op.
std::string_view overwriting_overload(std::string_view op);

}  // namespace lowtide
