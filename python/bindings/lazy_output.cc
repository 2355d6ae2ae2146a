#include "orttraining/lazy_output.h"

#include "python/bindings/bindings.h"
#include "python/bindings/values.h"

namespace py = pybind11;

namespace lowtide {

void bind_lazy_output(py::module_& module) {
  py::class_<LazyOutput, std::shared_ptr<LazyOutput>>(module, "LazyOutput")
      .def_property_readonly("placeholder",
                             [](const LazyOutput& self) { return to_python(self.placeholder()); })
      .def_property_readonly("ports", [](const LazyOutput& self) { return list_of(self.ports()); })
      .def_property_readonly("chunk_rows", &LazyOutput::chunk_rows)
      .def_property_readonly("has_inner_gradient", &LazyOutput::has_inner_gradient)
      .def("check", [](const LazyOutput& self) { running([&] { self.check(); }); })
      .def("protect_from",
           [](LazyOutput& self, const py::sequence& changing) {
             const std::vector<at::Tensor> tensors = tensors_from(changing);
             running([&] { self.protect_from(tensors); });
           })
      .def("note_built", &LazyOutput::note_built)
      .def("rows",
           [](const LazyOutput& self, py::handle index) {
             const at::Tensor rows = from_python(index).toTensor();
             return to_python(running([&] { return self.rows(rows); }));
           })
      .def("pull", [](const LazyOutput& self, py::handle index, py::handle gradient,
                      const py::sequence& so_far) {
        const at::Tensor rows = from_python(index).toTensor();
        const at::Tensor given = from_python(gradient).toTensor();
        std::vector<at::Tensor> totals = tensors_from(so_far);
        running([&] { self.pull(rows, given, totals); });
        return list_of(totals);
      });
}

}  // namespace lowtide
