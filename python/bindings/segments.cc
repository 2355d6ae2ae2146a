#include <pybind11/stl.h>

#include <utility>

#include "core/ir/verifier.h"
#include "core/text/graph_text.h"
#include "orttraining/executor/call.h"
#include "orttraining/executor/subprogram.h"
#include "orttraining/session/segmented_call.h"
#include "python/bindings/bindings.h"
#include "python/bindings/forward.h"

namespace py = pybind11;

namespace lowtide {
namespace {

using c10::IValue;

// The outputs, and the call if it may be suspended.
py::tuple run_segment(SegmentedCall& call, const std::shared_ptr<Session>& session,
                      const std::string& place, const std::string& module,
                      const py::sequence& arguments, py::object replay) {
  std::shared_ptr<Call> rerunnable;
  const py::list outputs = forward_with(arguments, std::move(replay), [&](const auto&... given) {
    return call.run(session, place, module, given..., rerunnable);
  });
  return py::make_tuple(outputs, rerunnable);
}

}  // namespace

void bind_segments(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<TraceHistory, std::shared_ptr<TraceHistory>>(module, "TraceHistory")
      .def(py::init<std::shared_ptr<BudgetState>>());
  const py::class_<OpenCalls::Call, std::shared_ptr<OpenCalls::Call>> handle(module, "OpenCall");
  py::class_<SegmentedCall>(module, "SegmentedCall")
      .def(py::init([](std::shared_ptr<TraceHistory> history, std::shared_ptr<BudgetState> budget,
                       std::shared_ptr<RecomputeOptions> asked, std::vector<std::int64_t> sizes,
                       bool accumulating, const std::string& device, const std::string& path,
                       Bytes jitter) {
        return std::make_unique<SegmentedCall>(
            std::move(history), std::move(budget), std::move(asked),
            CallShape{std::move(sizes), accumulating, path, jitter}, c10::Device(device));
      }))
      .def_property_readonly("records_stretches", &SegmentedCall::records_stretches)
      .def_property_readonly("may_be_refused", &SegmentedCall::may_be_refused)
      .def("name_for", [](const SegmentedCall& c,
                          const std::string& place) { return c.step().name_for(place); })
      .def("run", &run_segment)
      .def("add_stretch",
           [](SegmentedCall& c, const std::string& place, const std::string& module, Bytes bytes,
              const std::vector<std::string>& ops) {
             const auto [segment, is_recomputed] = c.add_stretch(place, module, bytes, ops);
             return std::pair(segment, is_recomputed);
           })
      .def("end_stretch", [](const SegmentedCall& c) { c.step().end_forward(); })
      .def("begin_backward_of",
           [](const SegmentedCall& c, std::size_t segment) { c.step().begin_backward(segment); })
      .def("begin_group", &SegmentedCall::begin_group)
      .def("end_group", &SegmentedCall::end_group)
      .def("end_checkpoint", [](const SegmentedCall& c) { c.step().end_checkpoint(); })
      .def("begin_rerun",
           [](const SegmentedCall& c, std::size_t first) { c.step().begin_rerun(first); })
      .def("pause", &SegmentedCall::pause)
      .def("resume", &SegmentedCall::resume)
      .def("abandon", [](const SegmentedCall& c) { c.step().finish(); })
      .def("is_over_budget", &SegmentedCall::is_over_budget)
      .def("refuse", &SegmentedCall::refuse)
      .def("finish", &SegmentedCall::finish)
      .def("note_out_of_memory", &SegmentedCall::note_out_of_memory)
      .def("report", &SegmentedCall::report, unlocked)
      .def("curve", &SegmentedCall::curve, unlocked)
      .def("plan", &SegmentedCall::plan, unlocked);

  py::class_<Call, std::shared_ptr<Call>>(module, "Call")
      .def("suspend", &Call::suspend)
      .def("resume", [](Call& call, const py::sequence& arguments, bool needs_outputs) {
        std::vector<IValue> inputs = inputs_from(arguments);
        return list_of(running([&] { return call.resume(std::move(inputs), needs_outputs); }));
      });

  py::class_<Subprogram>(module, "Subprogram")
      .def(py::init([](const std::string& text) {
        Graph graph = parse_graph(text);
        verify(graph);
        return std::make_unique<Subprogram>(std::move(graph));
      }))
      .def("run", [](const Subprogram& program, const py::sequence& arguments) {
        const std::vector<IValue> inputs = inputs_from(arguments);
        return list_of(running([&] {
          std::vector<at::Tensor> results;
          for (const IValue& result : program.run(inputs, {})) results.push_back(result.toTensor());
          return results;
        }));
      });
}

}  // namespace lowtide
