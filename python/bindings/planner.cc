#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "python/bindings/bindings.h"
#include "recompute/budget/trace.h"

namespace py = pybind11;

namespace lowtide {
namespace {

// The fields of budget::TraceNode, in order.
using NodeTuple = std::tuple<std::vector<int>, std::vector<int>, double, Bytes, bool, bool>;

std::pair<std::vector<int>, Bytes> plan_trace(std::vector<Bytes> bytes, std::vector<int> inputs,
                                              std::vector<int> outputs,
                                              const std::vector<NodeTuple>& nodes,
                                              std::optional<Bytes> budget) {
  budget::Trace trace{std::move(bytes), std::move(inputs), std::move(outputs)};
  for (const auto& [reads, writes, seconds, scratch, backward, random] : nodes) {
    trace.nodes.push_back({reads, writes, seconds, scratch, backward, random});
  }
  budget::TracePlan plan = budget::plan_trace(trace, budget, check_signals);
  return {std::move(plan.schedule), plan.peak};
}

}  // namespace

void bind_planner(py::module_& module) {
  module.def("plan_trace", &plan_trace, py::arg("bytes"), py::arg("inputs"), py::arg("outputs"),
             py::arg("nodes"), py::arg("budget"),
             "A schedule and its peak. Each node is (reads, writes, seconds, scratch, backward, "
             "random). A budget of None asks for the smallest plan.");
}

}  // namespace lowtide
