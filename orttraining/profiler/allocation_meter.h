#pragma once

#include <c10/core/Device.h>

#include <array>
#include <memory>
#include <mutex>
#include <optional>

#include "orttraining/profiler/memory_watch.h"
#include "orttraining/profiler/phase.h"

namespace lowtide {

// All figures are relative to what was allocated when the meter was made.
struct MemoryReading {
  Bytes peak = 0;
  Bytes net = 0;  // Negative if more was freed than allocated.
  // By RunPhase: the highest level that an allocation of that phase reached, if it made any.
  std::array<std::optional<Bytes>, kRunPhaseNames.size()> phase_peaks;
};

// Measures what all threads allocate on one device while it lives. Meters may nest or overlap.
// See memory_watch.h for what is seen on each kind of device.
//
//   AllocationMeter meter(input.device());
//   const at::Tensor output = run_op(input);
//   const Bytes workspace = meter.peak_bytes() - meter.net_bytes();
class AllocationMeter {
 public:
  explicit AllocationMeter(c10::Device device);

  MemoryReading read() const;
  // Afterwards the peak is counted anew, from the present level.
  MemoryReading take();
  Bytes peak_bytes() const { return read().peak; }
  Bytes net_bytes() const { return read().net; }

 private:
  void record(MemoryChange change);

  mutable std::mutex mutex_;
  MemoryReading reading_;
  std::unique_ptr<MemoryWatch> watch_;  // Last, so that it closes before the rest is destroyed.
};

}  // namespace lowtide
