#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <utility>

#include "orttraining/cuda_graphs/graph_cache.h"
#include "orttraining/session/session.h"
#include "python/bindings/bindings.h"
#include "python/bindings/values.h"

namespace py = pybind11;

namespace lowtide {
namespace {

class PythonGraph final : public DeviceGraph {
 public:
  explicit PythonGraph(const py::tuple& recorded)
      : graph_(recorded[0]), bytes_(recorded[1].cast<Bytes>()) {}

  void replay() override {
    const py::gil_scoped_acquire gil;
    graph_.get().attr("replay")();
  }
  [[nodiscard]] Bytes bytes() const override { return bytes_; }
  [[nodiscard]] py::object object() const { return graph_.get(); }

 private:
  Held graph_;
  Bytes bytes_;
};

// at::cuda::CUDAGraph is reached through Python, since its header needs the CUDA toolkit's.
class PythonGraphDevice final : public GraphDevice {
 public:
  explicit PythonGraphDevice(const py::object& device)
      : device_(device),
        traits_{device.attr("type").cast<std::string>(),
                device.attr("launch_seconds").cast<double>(),
                device.attr("fixed_bytes").cast<Bytes>(),
                device.attr("bytes_per_graph").cast<Bytes>()} {}

  [[nodiscard]] const Traits& traits() const override { return traits_; }
  std::unique_ptr<DeviceGraph> record(const std::string& device, const std::function<void()>& work,
                                      const DeviceGraph* earlier) override {
    const py::gil_scoped_acquire gil;
    const auto* known = dynamic_cast<const PythonGraph*>(earlier);
    const py::object sibling = known == nullptr ? py::object(py::none()) : known->object();
    return std::make_unique<PythonGraph>(device_.get().attr("record")(device, work, sibling));
  }

 private:
  Held device_;
  Traits traits_;
};

}  // namespace

void bind_graphs(py::module_& module) {
  using Status = StepGraphs::Status;
  py::class_<Status>(module, "GraphStatus")
      .def_readonly("graphs", &Status::graphs)
      .def_readonly("replays", &Status::replays)
      .def_readonly("bytes", &Status::bytes)
      .def_readonly("failure", &Status::failure);

  // A thread that replays holds the cache's locks and takes the GIL.
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<GraphCache, std::shared_ptr<GraphCache>>(module, "GraphCache")
      .def(py::init([](const py::object& device) {
        return std::make_shared<GraphCache>(std::make_shared<PythonGraphDevice>(device));
      }))
      .def("serve", [](std::shared_ptr<GraphCache> cache,
                       Session& session) { session.use_graphs(std::move(cache)); })
      .def("set_conditions", &GraphCache::set_conditions, unlocked)
      .def("status", &GraphCache::status, unlocked);
}

}  // namespace lowtide
