#include "recompute/plans/plan.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>

#include "flash_attn/recompute_rules.h"
#include "python/bindings/bindings.h"
#include "recompute/plans/plan_table.h"

namespace py = pybind11;

namespace lowtide {
namespace {

py::tuple pickle_plan(const Plan& plan) {
  return py::make_tuple(to_json(plan), plan.source);
}

Plan unpickle_plan(const py::tuple& state) {
  return parse_plan(state[0].cast<std::string>(), state[1].cast<std::string>());
}

bool counts_occurrences(const Plan& plan) {
  return std::ranges::any_of(plan.clusters,
                             [](const ClusterRequest& id) { return id.count > 0; }) ||
         std::ranges::any_of(plan.rules, [](const Rule& rule) {
           return !std::holds_alternative<occurrence::All>(rule.occurrences);
         });
}

py::tuple pickle_row(const PlanRow& row) {
  return py::make_tuple(row.config, row.frequency, row.applied, row.on, row.saved_bytes,
                        row.saved_symbolic);
}

PlanRow unpickle_row(const py::tuple& state) {
  return {.config = state[0].cast<std::string>(),
          .frequency = state[1].cast<int>(),
          .applied = state[2].cast<int>(),
          .on = state[3].cast<bool>(),
          .saved_bytes = state[4].cast<Bytes>(),
          .saved_symbolic = state[5].cast<std::string>()};
}

std::string row_repr(const PlanRow& row) {
  return concat("PlanRow(config='", row.config, "', frequency=", row.frequency,
                ", applied=", row.applied, ", saved_bytes=", row.saved_bytes, ")");
}

}  // namespace

void bind_plan(py::module_& module) {
  py::class_<Plan>(module, "Plan", "What to recompute. The default one recomputes nothing.")
      .def(py::init<>())
      .def_readonly("source", &Plan::source, "Begins each warning about it.")
      .def_readonly("is_ort_form", &Plan::is_ort_form)
      .def_readonly("layerwise", &Plan::layerwise)
      .def_property_readonly("counts_occurrences", &counts_occurrences)
      .def_readonly("warnings", &Plan::warnings, "From reading it.")
      .def("to_json", &to_json)
      .def(py::pickle(&pickle_plan, &unpickle_plan));

  py::class_<PlanRow>(module, "PlanRow", "The recomputable subgraphs that share one cluster id.")
      .def_readonly("config", &PlanRow::config, "Can be pasted into a plan.")
      .def_readonly("frequency", &PlanRow::frequency)
      .def_readonly("applied", &PlanRow::applied, "How many of them are recomputed.")
      .def_readonly("on", &PlanRow::on)
      .def_readonly("saved_bytes", &PlanRow::saved_bytes, "If all of them are recomputed.")
      .def_readonly("saved_symbolic", &PlanRow::saved_symbolic)
      .def(
          "__eq__", [](const PlanRow& a, const PlanRow& b) { return a == b; }, py::is_operator())
      .def("__repr__", &row_repr)
      .def(py::pickle(&pickle_row, &unpickle_row));

  module.def("load_plan", &load_plan, py::arg("path_or_text"));
  module.def("read_plan_file", &read_plan_file, py::arg("path"));
  module.def("parse_plan", &parse_plan, py::arg("text"), py::arg("source_name") = "<plan>");
  module.def("format_plan_table", &format_plan_table, py::arg("rows"));
  module.def("is_flash_attn_function", &is_flash_attn_function, py::arg("qualified_name"));
}

}  // namespace lowtide
