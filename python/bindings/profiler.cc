#include <pybind11/pybind11.h>

#include <memory>
#include <string>

#include "orttraining/profiler/allocation_meter.h"
#include "orttraining/profiler/phase_detection.h"
#include "python/bindings/bindings.h"

namespace lowtide {
namespace {

namespace py = pybind11;

// A meter that Python can stop without waiting for the garbage collector.
class Recording {
 public:
  explicit Recording(const std::string& device)
      : running_(std::make_unique<Running>(c10::Device(device))) {}

  void stop() {
    last_ = read();
    running_.reset();
  }

  MemoryReading read() const { return running_ ? running_->meter.read() : last_; }

 private:
  struct Running {
    explicit Running(c10::Device device) : meter(device) {}
    OptimizerStepDetector detector;
    AllocationMeter meter;
  };

  std::unique_ptr<Running> running_;
  MemoryReading last_;
};

// Charges what Python allocates inside a `with` block to recomputation.
struct Recomputing {
  std::optional<PhaseScope> scope;
};

py::dict peaks_by_name(const MemoryReading& reading) {
  py::dict peaks;
  for (size_t phase = 0; phase < kRunPhaseNames.size(); ++phase) {
    if (const auto peak = reading.phase_peaks[phase])
      peaks[py::cast(kRunPhaseNames[phase])] = *peak;
  }
  return peaks;
}

}  // namespace

void bind_profiler(py::module_& module) {
  py::class_<MemoryReading>(module, "MemoryReading")
      .def_readonly("peak", &MemoryReading::peak)
      .def_readonly("net", &MemoryReading::net)
      .def_property_readonly("phase_peaks", &peaks_by_name);

  py::class_<Recomputing>(module, "recomputing")
      .def(py::init<>())
      .def("__enter__", [](Recomputing& self) { self.scope.emplace(RunPhase::kRecompute); })
      .def("__exit__", [](Recomputing& self, const py::args&) { self.scope.reset(); });

  py::class_<Recording>(module, "MemoryRecording")
      .def(py::init<const std::string&>(), py::arg("device"))
      .def("stop", &Recording::stop)
      .def("read", &Recording::read);
}

}  // namespace lowtide
