#include "core/op_traits.h"

#include <algorithm>
#include <array>

namespace lowtide {

std::string_view without_overload(std::string_view op) {
  return op.substr(0, op.find('.', op.find('.') + 1));
}

bool is_discrete_choice(std::string_view op) {
  static constexpr auto kChoices = std::to_array<std::string_view>(
      {"aten.topk", "aten.sort", "aten.argsort", "aten.argmax", "aten.argmin", "aten.kthvalue",
       "aten.median", "aten.nanmedian", "aten.mode", "aten.multinomial", "aten.bucketize",
       "aten.searchsorted", "aten.histc", "aten.bincount"});
  return op == "aten.max.dim" || op == "aten.min.dim" ||
         std::ranges::find(kChoices, without_overload(op)) != kChoices.end();
}

bool is_collective(std::string_view op) {
  return op.starts_with("c10d") || op.starts_with("_c10d_functional") ||
         op.starts_with("_dtensor.") || op.starts_with("symm_mem.");
}

}  // namespace lowtide
