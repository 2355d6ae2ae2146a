#include "core/ops/op_traits.h"
#include "python/bindings/bindings.h"

namespace lowtide {

void bind_ops(pybind11::module_& module) {
  module.def("is_collective", &is_collective, pybind11::arg("op"));
}

}  // namespace lowtide
