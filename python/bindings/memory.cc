#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <vector>

#include "core/memory/offsets.h"
#include "orttraining/offload/offloader.h"
#include "python/bindings/bindings.h"
#include "recompute/memory_budget.h"

namespace py = pybind11;

namespace lowtide {
namespace {

std::optional<Bytes> parse_size(const std::string& text) {
  const std::optional<MemoryBudget> size = parse_budget(text);
  if (!size || size->kind != MemoryBudget::Kind::kBytes) return {};
  return static_cast<Bytes>(std::min(size->amount, 0x1p62));
}

std::tuple<std::vector<Bytes>, Bytes, Bytes> place(
    const std::vector<std::tuple<std::int64_t, std::int64_t, Bytes>>& buffers) {
  std::vector<BufferRequest> requests;
  requests.reserve(buffers.size());
  for (const auto& [begin, end, bytes] : buffers) requests.push_back({begin, end, bytes});
  BlockLayout layout = plan_offsets(requests);
  return {std::move(layout.offsets), layout.bytes, layout.bound};
}

}  // namespace

void bind_memory(py::module_& module) {
  module.def("parse_size", &parse_size, py::arg("text"));
  module.def("plan_offsets", &place, py::arg("buffers"), py::call_guard<py::gil_scoped_release>(),
             "The offsets, the block's size and its lower bound, for (begin, end, bytes) each.");

  py::class_<OffloadStatistics>(module, "OffloadStatistics")
      .def_readonly("offloaded", &OffloadStatistics::offloaded)
      .def_readonly("requested", &OffloadStatistics::requested)
      .def_readonly("allocated", &OffloadStatistics::allocated)
      .def_readonly("reserved", &OffloadStatistics::reserved)
      .def_readonly("pinnings", &OffloadStatistics::pinnings);

  py::class_<Offloader, std::shared_ptr<Offloader>>(module, "Offloader")
      .def(py::init([](std::optional<Bytes> limit, std::function<Bytes()> host_share) {
             return std::make_shared<Offloader>(Offloader::Settings{limit, std::move(host_share)});
           }),
           py::arg("limit"), py::arg("host_share"))
      .def(
          "simulate",
          [](Offloader& offloader, std::optional<double> rate, double max_delay, std::uint32_t seed,
             Bytes pinnable, Bytes least_bytes) {
            offloader.simulate(make_thread_engine({max_delay, seed, pinnable, least_bytes}), rate);
          },
          py::arg("rate"), py::arg("max_delay") = 0, py::arg("seed") = 0,
          py::arg("pinnable") = INT64_MAX, py::arg("least_bytes") = 0)
      .def("reset_statistics", &Offloader::reset_statistics)
      .def("statistics", &Offloader::statistics)
      .def("take_warnings", &Offloader::take_warnings);
}

}  // namespace lowtide
