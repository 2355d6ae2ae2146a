#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <string>

#include "core/error.h"

namespace lowtide {

void bind_errors(pybind11::module_& module);
void bind_export(pybind11::module_& module);
void bind_files(pybind11::module_& module);
void bind_forecast(pybind11::module_& module);
void bind_graphs(pybind11::module_& module);
void bind_kernels(pybind11::module_& module);
void bind_lazy_output(pybind11::module_& module);
void bind_ops(pybind11::module_& module);
void bind_placement(pybind11::module_& module);
void bind_memory(pybind11::module_& module);
void bind_plan(pybind11::module_& module);
void bind_profiler(pybind11::module_& module);
void bind_segments(pybind11::module_& module);
void bind_session(pybind11::module_& module);
void bind_packing(pybind11::module_& module);

// Raises KeyboardInterrupt, or what another signal's handler raises, if one is pending.
void check_signals();

// Runs `work`. A fault of the system becomes an OSError for `path`, as with Python's own files.
void with_os_errors(const std::string& path, const std::function<void()>& work);

// Makes `error` the current Python exception, as the matching class of lowtide._errors.
void set_python_error(const Error& error);

}  // namespace lowtide
