#include <utility>

#include "orttraining/kernels/kernel_cache.h"
#include "python/bindings/bindings.h"

namespace lowtide {

void bind_kernels(pybind11::module_& module) {
  module.def("kernel_cache_counts", [] {
    const auto [lowered, bound] = kernel_cache_counts();
    return std::pair(lowered, bound);
  });
}

}  // namespace lowtide
