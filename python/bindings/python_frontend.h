#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "orttraining/profiler/tracer.h"

namespace lowtide::profiler {

// Finds the running module and optimizer by reading the thread's Python stack. Hooks would do too,
// but Dynamo guards on them: opening a profile would make every wrapped or compiled model capture
// again. It runs no Python code, and keeps no module alive. The GIL protects its state.
class PythonFrontend final : public Frontend {
 public:
  // Needs the GIL, as do the next two.
  static PythonFrontend& instance();
  // From now on, each model's roles are assigned again when it is met. Forgets its names if `anew`.
  void begin(bool anew);
  // Assigns the roles of the tensors that the known modules hold now.
  void note_modules();

  Place locate() override;
  void note_optimizer() override;

 private:
  struct KnownModule {
    pybind11::weakref module;
    std::string_view name;
    int round = 0;
  };

  struct KnownCode {
    pybind11::object code;
    bool is_library = false;
    std::unordered_map<int, std::string_view> sources;  // By line.
  };

  PythonFrontend();
  Place read_stack();
  std::string_view source_of(PyFrameObject* frame, const pybind11::object& code);
  KnownModule* find(pybind11::handle module);
  std::string_view learn(const std::vector<pybind11::object>& inner_to_outer);
  std::string root_name(pybind11::handle module);
  void add_tree(pybind11::handle module, std::string_view name);

  pybind11::object module_call_, optimizer_step_;  // Code objects.
  std::vector<std::string> library_folders_;
  std::unordered_map<PyObject*, KnownModule> modules_;
  std::unordered_map<PyObject*, KnownCode> codes_;
  int round_ = 0;
};

}  // namespace lowtide::profiler
