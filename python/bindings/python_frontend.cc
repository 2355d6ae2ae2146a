#include "python/bindings/python_frontend.h"

#include <frameobject.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "core/error.h"

namespace py = pybind11;

namespace lowtide::profiler {
namespace {

constexpr std::size_t kMaxCodes = 20'000;

template <typename T>
py::object stolen(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

PyFrameObject* as_frame(const py::object& frame) {
  return reinterpret_cast<PyFrameObject*>(frame.ptr());
}

// Calls `visit(frame, code)` from the innermost frame outwards, until it returns true.
template <typename Visit>
void walk_stack(const Visit& visit) {
  for (py::object frame = stolen(PyThreadState_GetFrame(PyThreadState_Get())); frame;
       frame = stolen(PyFrame_GetBack(as_frame(frame)))) {
    if (visit(frame, stolen(PyFrame_GetCode(as_frame(frame))))) return;
  }
}

// A profile must never be the reason that an operator fails.
template <typename Action>
void with_python(const Action& action) {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return;
  const py::gil_scoped_acquire gil;
  const py::error_scope pending;
  try {
    action();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it stays unnamed.
  }
}

// A name may hold what UTF-8 cannot.
std::string text_of(py::handle name) {
  if (!py::isinstance<py::str>(name)) return "?";
  return py::bytes(name.attr("encode")("utf-8", "replace"));
}

// A copy of a dictionary among an object's own attributes; empty if there is none.
py::dict own_dict(py::handle object, const char* name) {
  const py::object own = stolen(PyObject_GenericGetDict(object.ptr(), nullptr));
  if (!own) throw py::error_already_set();
  PyObject* found = PyDict_GetItemString(own.ptr(), name);
  return found != nullptr && PyDict_Check(found) ? py::dict(stolen(PyDict_Copy(found)))
                                                 : py::dict();
}

// Undefined for anything but a tensor. Of a DTensor, this rank's part.
at::Tensor tensor_in(py::handle object) {
  if (!THPVariable_Check(object.ptr())) return {};
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  if (!tensor.unsafeGetTensorImpl()->is_python_dispatch()) return tensor;
  return tensor_in(py::getattr(object, "_local_tensor", py::none()));
}

void note_gradient(const at::Tensor& weight) {
  if (weight.defined() && weight.is_leaf()) {
    tracing::assign(weight.grad(), Category::kGradients, weight, "grad");
  }
}

void note_tensors(py::handle module, std::string_view name) {
  for (const char* kind : {"_parameters", "_buffers"}) {
    for (const auto [key, value] : own_dict(module, kind)) {
      const at::Tensor weight = tensor_in(value);
      tracing::assign(weight, name, intern(text_of(key)));
      note_gradient(weight);
    }
  }
}

std::string class_name(py::handle module) {
  return text_of(py::type::handle_of(module).attr("__name__"));
}

}  // namespace

PythonFrontend& PythonFrontend::instance() {
  static auto* const frontend = new PythonFrontend;  // It must outlive the interpreter.
  return *frontend;
}

PythonFrontend::PythonFrontend() {
  const py::module_ torch = py::module_::import("torch");
  module_call_ = torch.attr("nn").attr("Module").attr("_wrapped_call_impl").attr("__code__");
  const py::object optimizer = torch.attr("optim").attr("Optimizer");
  optimizer_step_ = optimizer.attr("profile_hook_step")(optimizer.attr("step")).attr("__code__");
  for (const py::module_& library : {torch, py::module_::import("lowtide")}) {
    library_folders_.push_back(text_of(library.attr("__path__")[py::int_(0)]) + "/");
  }
}

void PythonFrontend::begin(bool anew) {
  ++round_;
  if (anew) modules_.clear();
}

void PythonFrontend::note_modules() {
  std::vector<std::pair<py::object, std::string_view>> alive;
  alive.reserve(modules_.size());
  for (const auto& [address, known] : modules_) alive.emplace_back(known.module(), known.name);
  for (const auto& [module, name] : alive) {
    if (!module.is_none()) note_tensors(module, name);
  }
}

Place PythonFrontend::locate() {
  Place place;
  with_python([&] { place = read_stack(); });
  return place;
}

Place PythonFrontend::read_stack() {
  Place place;
  std::vector<py::object> running;
  walk_stack([&](const py::object& frame, const py::object& code) {
    if (place.source.empty()) place.source = source_of(as_frame(frame), code);
    if (place.module.empty() && code.is(module_call_)) {
      running.push_back(frame.attr("f_locals")["self"]);
      const KnownModule* known = running.size() == 1 ? find(running.front()) : nullptr;
      if (known != nullptr && known->round == round_) place.module = known->name;
    }
    return !place.module.empty() && !place.source.empty();
  });
  if (place.module.empty()) place.module = learn(running);
  return place;
}

std::string_view PythonFrontend::source_of(PyFrameObject* frame, const py::object& code) {
  const auto file = [&] { return text_of(code.attr("co_filename")); };
  if (!codes_.contains(code.ptr())) {
    const bool is_library = std::ranges::any_of(
        library_folders_, [name = file()](const auto& folder) { return name.starts_with(folder); });
    if (codes_.size() >= kMaxCodes) std::exchange(codes_, {}).clear();
    codes_[code.ptr()] = {.code = code, .is_library = is_library};
  }
  KnownCode& known = codes_[code.ptr()];
  if (known.is_library) return {};
  const int line = PyFrame_GetLineNumber(frame);
  std::string_view& source = known.sources[line];
  if (source.empty()) source = intern(concat(file(), ":", line));
  return source;
}

PythonFrontend::KnownModule* PythonFrontend::find(py::handle module) {
  const auto found = modules_.find(module.ptr());
  return found != modules_.end() && found->second.module().is(module) ? &found->second : nullptr;
}

// A module that no running module holds is named for its class, under the one that called it.
std::string_view PythonFrontend::learn(const std::vector<py::object>& inner_to_outer) {
  std::string_view name;
  for (auto module = inner_to_outer.rbegin(); module != inner_to_outer.rend(); ++module) {
    if (const KnownModule* known = find(*module)) {
      name = known->name;
    } else {
      name = intern(name.empty() ? root_name(*module) : concat(name, ".", class_name(*module)));
    }
    add_tree(*module, name);
  }
  return name;
}

std::string PythonFrontend::root_name(py::handle module) {
  std::erase_if(modules_, [](const auto& entry) { return entry.second.module().is_none(); });
  const std::string base = class_name(module);
  const py::object attributes = module.attr("__dict__");
  std::string name = base;
  // A wrapper and its model share their attributes, and so their name.
  const auto takes_name = [&](const auto& entry) {
    if (entry.second.name != name) return false;
    const py::object other = entry.second.module();
    return !other.is_none() && !attributes.is(other.attr("__dict__"));
  };
  for (int count = 2; std::ranges::any_of(modules_, takes_name); ++count) {
    name = concat(base, "#", count);
  }
  return name;
}

void PythonFrontend::add_tree(py::handle module, std::string_view name) {
  if (const KnownModule* known = find(module)) {
    if (known->round == round_) return;
    name = known->name;
  }
  KnownModule entry{py::weakref(module), name, round_};
  modules_[module.ptr()] = std::move(entry);
  note_tensors(module, name);
  for (const auto [key, child] : own_dict(module, "_modules")) {
    if (!child.is_none()) add_tree(child, intern(concat(name, ".", text_of(key))));
  }
}

void PythonFrontend::note_optimizer() {
  with_python([&] {
    py::object optimizer;
    walk_stack([&](const py::object& frame, const py::object& code) {
      if (code.is(optimizer_step_)) optimizer = frame.attr("f_locals")["self"];
      return static_cast<bool>(optimizer);
    });
    if (!optimizer) return;
    for (const auto [key, state] : own_dict(optimizer, "state")) {
      if (!PyDict_Check(state.ptr())) continue;
      const at::Tensor weight = tensor_in(key);
      tracing::assign(weight, {}, {});
      note_gradient(weight);
      for (const auto [name, value] : py::dict(stolen(PyDict_Copy(state.ptr())))) {
        tracing::assign(tensor_in(value), Category::kOptimizerState, weight, intern(text_of(name)));
      }
    }
  });
}

}  // namespace lowtide::profiler
