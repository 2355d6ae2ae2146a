#pragma once

#include <ATen/core/ivalue.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Exceptions.h>

#include <vector>

// Between Python's objects and the runtime's values.
namespace lowtide {

// A Python object that any thread may release.
class Held : public torch::CustomClassHolder {
 public:
  explicit Held(pybind11::object object) : object_(object.release().ptr()) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() override {
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(object_);
    PyGILState_Release(state);
  }
  [[nodiscard]] pybind11::object get() const {
    return pybind11::reinterpret_borrow<pybind11::object>(object_);
  }

 private:
  PyObject* object_;
};

// Anything but a tensor, a number or None becomes a capsule that holds it.
c10::IValue from_python(pybind11::handle object);
pybind11::object to_python(const c10::IValue& value);
std::vector<c10::IValue> inputs_from(const pybind11::sequence& arguments);
std::vector<at::Tensor> tensors_from(const pybind11::sequence& arguments);
pybind11::list list_of(const std::vector<at::Tensor>& tensors);

// Runs kernels without the GIL, and raises their errors as PyTorch does.
template <typename Work>
auto running(const Work& work) {
  try {
    const pybind11::gil_scoped_release unlocked;
    return work();
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
    throw pybind11::error_already_set();
  }
}

}  // namespace lowtide
