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

// The overload of a pointwise or row-wise op that takes an `out` tensor, where that may be one of
// its operands and the bits are the same. Empty for every other op.
std::string_view overwriting_overload(std::string_view op);

// The op is safe on indices that are all zero. Most other ops that take integers are not known to
// be, and on a GPU a bad index ends the process.
bool accepts_zero_indices(std::string_view op);

// The op is right for arguments of any strides. Views such as `view` are not, and nor are kernels
// whose callers make their arguments contiguous.
bool accepts_any_strides(std::string_view op);

// The op may take a workspace at some sizes though it takes none at others.
bool chooses_algorithm_by_size(std::string_view op);

}  // namespace lowtide
