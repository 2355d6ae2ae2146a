#include "orttraining/session/lazy_output.h"

#include <utility>

#include "orttraining/executor/autograd_glue.h"
#include "python/bindings/bindings.h"
#include "python/bindings/values.h"

namespace py = pybind11;

namespace lowtide {
namespace {

// Some C functions, such as `to_dlpack`, take a tensor's address without asking its class. The
// storage of a wrapper subclass then becomes that of `values()`. PyTorch 2.11 can only refuse.
template <typename Storage>
void fill_on_access(Storage& storage, py::object values) {
  if constexpr (requires { storage.clear_materializer(); }) {
    storage.set_data_ptr_noswap(c10::DataPtr(
        nullptr, new Held(std::move(values)), [](void* held) { delete static_cast<Held*>(held); },
        storage.device()));
    storage.set_materializer([](c10::StorageImpl* self) {
      const py::gil_scoped_acquire gil;
      const auto* held = static_cast<Held*>(self->_mutable_data_ptr_no_checks().get_context());
      auto owner = std::make_unique<at::Tensor>(from_python(held->get()()).toTensor());
      void* const data = owner->mutable_data_ptr();
      self->set_data_ptr_noswap(c10::DataPtr(
          data, owner.release(), [](void* tensor) { delete static_cast<at::Tensor*>(tensor); },
          self->device()));
    });
  } else {
    storage.set_throw_on_mutable_data_ptr();
  }
}

}  // namespace

void bind_lazy_output(py::module_& module) {
  module.def("fill_on_access", [](py::handle wrapper, py::object values) {
    fill_on_access(*from_python(wrapper).toTensor().storage().unsafeGetStorageImpl(),
                   std::move(values));
  });
  py::class_<LazyOutput, std::shared_ptr<LazyOutput>>(module, "LazyOutput")
      .def_property_readonly("placeholder",
                             [](const LazyOutput& self) { return to_python(self.placeholder()); })
      .def_property_readonly("ports", [](const LazyOutput& self) { return list_of(self.ports()); })
      .def_property_readonly("anchor",
                             [](const LazyOutput& self) { return to_python(self.anchor()); })
      .def_property_readonly("fits_whole", &LazyOutput::fits_whole)
      .def("is_replayed", [](const LazyOutput& self) { return is_replayed(self.anchor()); })
      .def("watch",
           [](const LazyOutput& self, py::handle values) {
             return to_python(self.watch(from_python(values).toTensor()));
           })
      .def_property_readonly("chunk_rows", &LazyOutput::chunk_rows)
      .def_property_readonly("has_inner_gradient", &LazyOutput::has_inner_gradient)
      .def("check", [](const LazyOutput& self) { running([&] { self.check(); }); })
      .def("protect_from",
           [](LazyOutput& self, const py::sequence& changing) {
             const std::vector<at::Tensor> tensors = tensors_from(changing);
             running([&] { self.protect_from(tensors); });
           })
      .def("share_weights", &LazyOutput::share_weights)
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
