#include "orttraining/session/session.h"

#include <pybind11/stl.h>

#include <chrono>
#include <utility>

#include "core/io/disk_cache.h"
#include "core/ops/op_traits.h"
#include "core/text/graph_text.h"
#include "orttraining/executor/autograd_glue.h"
#include "orttraining/executor/checksums.h"
#include "orttraining/memory/lazy_clone.h"
#include "orttraining/offload/offloader.h"
#include "orttraining/session/attention_probe.h"
#include "orttraining/session/lazy_output.h"
#include "python/bindings/bindings.h"
#include "python/bindings/forward.h"
#include "python/bindings/values.h"
#include "recompute/segments/segment_plans.h"

namespace py = pybind11;

namespace lowtide {
namespace {

using c10::IValue;

// Runs PythonOps through a list of objects with `forward` and `backward` methods.
class PythonHost final : public Host {
 public:
  explicit PythonHost(py::list ops) : ops_(std::move(ops)) {}

  IValue remember(int handle) override { return call("remember", handle, {}).at(0); }
  std::vector<IValue> forward(int handle, std::vector<IValue> arguments) override {
    return call("forward", handle, arguments);
  }
  std::vector<IValue> backward(int handle, std::vector<IValue> arguments) override {
    return call("backward", handle, arguments);
  }
  void poll() override {
    // Taking the lock may have to wait for another thread's turn to end.
    const auto now = std::chrono::steady_clock::now();
    if (now - polled_ < std::chrono::milliseconds(100)) return;
    polled_ = now;
    check_signals();
  }
  void raise(const Error& error) override {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    throw py::error_already_set();
  }

 private:
  std::vector<IValue> call(const char* method, int handle, const std::vector<IValue>& arguments) {
    const py::gil_scoped_acquire gil;
    py::list converted;
    for (const IValue& argument : arguments) converted.append(to_python(argument));
    std::vector<IValue> results;
    for (const py::handle result : ops_.get()[py::int_(handle)].attr(method)(converted)) {
      IValue value = from_python(result);
      // A tensor that Python has seen can never be overwritten or become a .grad without a copy.
      results.push_back(value.isTensor() ? value.toTensor().tensor_data() : std::move(value));
    }
    return results;
  }

  Held ops_;
  std::chrono::steady_clock::time_point polled_;
};

// For a segment: its name, its module's path, and whether that lies within a layer.
using SegmentPlace = std::tuple<std::string, std::string, bool>;

std::shared_ptr<Session> make_session(const std::string& text, const RecomputeOptions& asked,
                                      bool exact, std::shared_ptr<BudgetState> budget,
                                      py::list python_ops,
                                      const std::optional<PlacementOptions>& placement,
                                      std::shared_ptr<Offloader> offloader,
                                      std::shared_ptr<DiskCache> cache,
                                      const std::optional<SegmentPlace>& segment) {
  auto host = std::make_shared<PythonHost>(std::move(python_ops));
  const py::gil_scoped_release unlocked;
  PipelineOptions options{.recompute = asked,
                          .has_budget = budget->kind() != MemoryBudget::Kind::kNone,
                          .exact = exact,
                          .placement = placement.value_or(PlacementOptions{}),
                          .has_attention_kernel = has_attention_kernel,
                          .cache = std::move(cache)};
  Graph graph = parse_graph(text);
  if (segment) {
    const auto& [name, module, is_in_layer] = *segment;
    options.recompute = segment_options(asked, name, is_in_layer);
    options.allows_lazy_outputs = !is_in_layer;
    rebase(graph, module);
  }
  return std::make_shared<Session>(std::move(graph), options, std::move(budget), host,
                                   std::move(offloader), segment.has_value());
}

std::shared_ptr<BudgetState> make_budget(const std::optional<std::string>& text) {
  const std::optional<MemoryBudget> budget = text ? parse_budget(*text) : MemoryBudget{};
  if (!budget) throw py::value_error("not a budget");
  return std::make_shared<BudgetState>(*budget);
}

py::list forward(Session& session, const py::sequence& arguments, py::object replay) {
  return forward_with(arguments, std::move(replay),
                      [&](const auto&... given) { return session.forward(given...); });
}

}  // namespace

void bind_session(py::module_& module) {
  py::class_<BudgetState, std::shared_ptr<BudgetState>>(module, "Budget")
      .def(py::init(&make_budget), py::arg("text"))
      .def_property_readonly(
          "is_auto", [](const BudgetState& b) { return b.kind() == MemoryBudget::Kind::kAuto; })
      .def("set_free_memory", &BudgetState::set_free_memory)
      .def("set_total", &BudgetState::set_total, py::arg("room"), py::arg("reserved"))
      .def("clear_total", &BudgetState::clear_total)
      .def_property_readonly("held", [](BudgetState& b) { return b.open_calls().held(); })
      .def("set_workspaces", &BudgetState::set_workspaces)
      .def("is_pressed_by", &BudgetState::is_pressed_by)
      .def("rows_at_once", &BudgetState::rows_at_once)
      .def("prefer_smallest_parts", &BudgetState::prefer_smallest_parts)
      .def("has_room_without_gradients", &BudgetState::has_room_without_gradients)
      .def("is_negligible", &BudgetState::is_negligible)
      .def_property_readonly("allowance",
                             [](const BudgetState& b) { return b.limit().goal.allowance(); });

  py::class_<RecomputeOptions, std::shared_ptr<RecomputeOptions>>(module, "RecomputeOptions")
      .def(py::init<Plan, int>(), py::arg("plan"), py::arg("level"))
      .def_property_readonly("treats_segments_alike", &treats_segments_alike);

  py::class_<Checksums>(module, "Checksums")
      .def(py::init([](const py::sequence& given, py::object complaint) {
        std::vector<at::Tensor> tensors = tensors_from(given);
        auto held = std::make_shared<Held>(std::move(complaint));
        return running([&] {
          return Checksums(std::move(tensors), [held](std::size_t position) {
            const py::gil_scoped_acquire gil;
            return held->get()(position).cast<std::string>();
          });
        });
      }))
      .def("verify", [](const Checksums& self, bool may_wait) {
        running([&] { may_wait ? self.verify() : self.verify_without_waiting(); });
      });
  module.def("as_view_of", [](py::handle output, py::handle base) {
    return to_python(as_view_of(from_python(output).toTensor(), from_python(base).toTensor()));
  });
  module.def("lazy_copy", [](py::handle given) {
    const at::Tensor tensor = from_python(given).toTensor();
    const at::Tensor copy = running([&] { return lazy_copy(tensor); });
    return copy.defined() ? to_python(copy) : py::none();
  });
  module.def("with_same_history", [](py::handle tensor) {
    return to_python(with_same_history(from_python(tensor).toTensor()));
  });
  module.def("is_discrete_choice", &is_discrete_choice, py::arg("op"));
  module.attr("SNAPSHOT_LIMIT") = kSnapshotLimit;

  py::class_<StepReport>(module, "StepReport")
      .def_readonly("budget", &StepReport::budget)
      .def_readonly("predicted_seconds", &StepReport::predicted_seconds)
      .def_readonly("predicted_peak", &StepReport::predicted_peak)
      .def_readonly("unoptimized_peak", &StepReport::unoptimized_peak)
      .def_readonly("recomputed_ops", &StepReport::recomputed_ops)
      .def_readonly("recomputed_python_ops", &StepReport::recomputed_python_ops)
      .def_readonly("chunked_regions", &StepReport::chunked_regions)
      .def_readonly("fused_kernels", &StepReport::fused_kernels)
      .def_readonly("unchunked", &StepReport::unchunked)
      .def_readonly("table", &StepReport::table)
      .def_readonly("streamed", &StepReport::streamed)
      .def_property_readonly("recomputed", [](const StepReport& report) {
        py::list nodes;
        for (const auto& [path, op, origin] : report.recomputed) {
          nodes.append(py::make_tuple(path, op, origin));
        }
        return nodes;
      });

  py::class_<Residency>(module, "Residency")
      .def_readonly("streamed", &Residency::streamed)
      .def_readonly("missing", &Residency::missing)
      .def_readonly("cause", &Residency::cause);

  // A thread that is planning holds the session's lock, and takes the GIL to look for Ctrl-C.
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<Session, std::shared_ptr<Session>>(module, "Session")
      .def(py::init(&make_session), py::arg("graph"), py::arg("asked"), py::arg("exact"),
           py::arg("budget"), py::arg("python_ops"), py::arg("placement"), py::arg("offloader"),
           py::arg("cache"), py::arg("segment"))
      .def("forward", &forward)
      .def("choose_residency",
           [](Session& session, const py::sequence& arguments, std::vector<bool> movable,
              Bytes room, double state) {
             const std::vector<IValue> inputs = inputs_from(arguments);
             return running([&] {
               return session.choose_residency(inputs, {std::move(movable), room, state});
             });
           })
      .def("fits_in_eager",
           [](Session& session, const py::sequence& arguments) {
             const std::vector<IValue> inputs = inputs_from(arguments);
             return running([&] { return session.fits_in_eager(inputs); });
           })
      .def("unchunkable_bytes", &Session::unchunkable_bytes, unlocked)
      .def("is_pressed_by_head",
           [](Session& session, const py::sequence& arguments) {
             const std::vector<IValue> inputs = inputs_from(arguments);
             return running([&] { return session.is_pressed_by_head(inputs); });
           })
      .def(
          "set_stepping",
          [](Session& session, std::vector<bool> inputs, double workspace) {
            session.set_stepping({std::move(inputs), workspace});
          },
          unlocked)
      .def("report", &Session::report, unlocked)
      .def("curve", &Session::curve, unlocked)
      .def("plan", &Session::plan, unlocked)
      .def("planning_seconds", &Session::planning_seconds, unlocked)
      .def("kernel_fallbacks", &Session::kernel_fallbacks, unlocked)
      .def("take_warnings", &Session::take_warnings, unlocked);
}

}  // namespace lowtide
