#include <pybind11/stl.h>

#include <utility>

#include "core/actions/assign.h"
#include "core/providers/setting.h"
#include "orttraining/session/session.h"
#include "python/bindings/bindings.h"
#include "recompute/plans/plan_source.h"

namespace py = pybind11;

namespace lowtide {
namespace {

// Turns the offset of a fault into a PlanError with its line and column.
template <typename Read>
void check(const std::string& text, const std::string& name, const Read& read) {
  try {
    read(text);
  } catch (const SettingError& error) {
    PlanSource(text.substr(0, error.offset()), name).fail(error.offset(), error.what());
  }
}

}  // namespace

void bind_placement(py::module_& module) {
  module.attr("CPU_PROVIDER") = kCpuProvider;
  module.attr("CUDA_PROVIDER") = kCudaProvider;
  py::class_<Provider>(module, "Provider")
      .def(py::init<std::string, std::string, bool, int, std::string>())
      .def_readonly("name", &Provider::name)
      .def_readonly("device", &Provider::device);
  py::class_<PlacementOptions>(module, "Placement")
      .def(py::init([](std::vector<Provider> providers, std::string home, const std::string& rules,
                       std::map<std::string, Bytes> limits, const std::string& statistics,
                       std::map<std::string, std::string> weights) {
        return PlacementOptions{
            std::move(providers),         std::move(home),   LayerRules(rules), std::move(limits),
            parse_statistics(statistics), std::move(weights)};
      }));

  module.def("find_provider", [](const std::vector<Provider>& providers, const std::string& word) {
    return find_provider(providers, word);
  });
  module.def("check_layer_rules", [](const std::string& rules) {
    check(rules, "layer_assignment", [](std::string_view text) { return LayerRules(text); });
  });
  module.def("check_statistics", [](const std::string& text, const std::string& name) {
    check(text, name, parse_statistics);
  });
  module.def("weight_providers", [](const Session& session) {
    return weight_providers(session.variant()->optimized.records);
  });
  module.def(
      "statistics_csv", [](const Session& session) { return to_csv(session.node_statistics()); },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace lowtide
