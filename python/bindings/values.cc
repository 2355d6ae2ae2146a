#include "python/bindings/values.h"

#include <torch/csrc/autograd/python_variable.h>

namespace py = pybind11;

namespace lowtide {

using c10::IValue;

IValue from_python(py::handle object) {
  if (THPVariable_Check(object.ptr())) return THPVariable_Unpack(object.ptr());
  if (object.is_none()) return {};
  if (py::isinstance<py::int_>(object)) return object.cast<std::int64_t>();
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  return IValue::make_capsule(
      c10::make_intrusive<Held>(py::reinterpret_borrow<py::object>(object)));
}

py::object to_python(const IValue& value) {
  if (value.isTensor())
    return py::reinterpret_steal<py::object>(THPVariable_Wrap(value.toTensor()));
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isCapsule()) return dynamic_cast<const Held&>(*value.toCapsule()).get();
  return py::none();
}

std::vector<IValue> inputs_from(const py::sequence& arguments) {
  std::vector<IValue> inputs;
  inputs.reserve(arguments.size());
  for (const py::handle argument : arguments) inputs.push_back(from_python(argument));
  return inputs;
}

std::vector<at::Tensor> tensors_from(const py::sequence& arguments) {
  std::vector<at::Tensor> tensors;
  for (const IValue& value : inputs_from(arguments)) tensors.push_back(value.toTensor());
  return tensors;
}

py::list list_of(const std::vector<at::Tensor>& tensors) {
  py::list list;
  for (const at::Tensor& tensor : tensors) list.append(to_python(tensor));
  return list;
}

}  // namespace lowtide
