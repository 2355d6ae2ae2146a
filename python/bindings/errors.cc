#include <string>

#include "python/bindings/bindings.h"
#include "recompute/budget/budget_planner.h"
#include "recompute/plans/plan.h"

namespace py = pybind11;

namespace lowtide {
namespace {

// A message may quote bytes of a broken file.
py::object lenient_text(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

py::object exception_for(const Error& error) {
  const py::module_ errors = py::module_::import("lowtide._errors");
  const py::object message = lenient_text(error.what());
  if (const auto* plan = dynamic_cast<const PlanError*>(&error)) {
    return errors.attr("PlanError")(message, lenient_text(plan->file()), plan->line(),
                                    plan->column(), lenient_text(plan->cause()));
  }
  if (const auto* budget = dynamic_cast<const BudgetError*>(&error)) {
    return errors.attr("BudgetError")(message, budget->minimum_bytes());
  }
  if (dynamic_cast<const BranchMiss*>(&error) != nullptr) return errors.attr("GraphMiss")(message);
  if (dynamic_cast<const GraphError*>(&error) != nullptr) {
    return errors.attr("CaptureError")(message);
  }
  return errors.attr("LowtideError")(message);
}

}  // namespace

void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void set_python_error(const Error& error) {
  const py::object raised = exception_for(error);
  PyErr_SetObject(py::type::handle_of(raised).ptr(), raised.ptr());
}

void bind_errors(py::module_& /*module*/) {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets the signature.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      set_python_error(error);
    }
  });
}

}  // namespace lowtide
