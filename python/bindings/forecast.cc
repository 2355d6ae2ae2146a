#include "recompute/step/forecast.h"

#include <pybind11/stl.h>

#include <string>

#include "core/text/graph_text.h"
#include "python/bindings/bindings.h"

namespace py = pybind11;

namespace lowtide {

void bind_forecast(py::module_& module) {
  py::class_<StepForecast>(module, "StepForecast")
      .def_readonly("peak", &StepForecast::peak)
      .def_readonly("seconds", &StepForecast::seconds);
  py::class_<PlanForecast>(module, "PlanForecast")
      .def_readonly("step", &PlanForecast::step)
      .def_readonly("recomputed", &PlanForecast::recomputed)
      .def_readonly("table", &PlanForecast::table)
      .def_readonly("warnings", &PlanForecast::warnings);

  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def(
      "forecast_eager", [](const std::string& graph) { return forecast_eager(parse_graph(graph)); },
      py::arg("graph"), unlocked);
  module.def(
      "forecast_curve",
      [](const std::string& graph, int points, bool exact) {
        return forecast_curve(parse_graph(graph), {.has_budget = true, .exact = exact}, points,
                              check_signals);
      },
      py::arg("graph"), py::arg("points"), py::arg("exact"), unlocked);
  module.def(
      "forecast_plan",
      [](const std::string& graph, const Plan& plan, bool exact) {
        PipelineOptions options{.exact = exact};
        options.recompute.plan = plan;
        return forecast_plan(parse_graph(graph), options);
      },
      py::arg("graph"), py::arg("plan"), py::arg("exact"), unlocked);
}

}  // namespace lowtide
