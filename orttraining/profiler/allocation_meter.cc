#include "orttraining/profiler/allocation_meter.h"

#include <algorithm>
#include <utility>

#include "orttraining/profiler/phase_detection.h"

namespace lowtide {

AllocationMeter::AllocationMeter(c10::Device device) {
  const auto listener = [this](MemoryChange change) { record(change); };
  watch_ = device.is_cpu() ? watch_host(listener) : watch_device(device, listener);
}

MemoryReading AllocationMeter::read() const {
  watch_->flush();
  const std::scoped_lock lock(mutex_);
  return reading_;
}

MemoryReading AllocationMeter::take() {
  watch_->flush();
  const std::scoped_lock lock(mutex_);
  return std::exchange(reading_, {.peak = reading_.net, .net = reading_.net});
}

void AllocationMeter::record(MemoryChange change) {
  const std::scoped_lock lock(mutex_);
  if (change.rise > 0) {
    const Bytes level = reading_.net + change.rise;
    reading_.peak = std::max(reading_.peak, level);
    auto& phase_peak = reading_.phase_peaks[static_cast<size_t>(current_phase())];
    phase_peak = std::max(phase_peak.value_or(0), level);
  }
  reading_.net += change.net;
}

}  // namespace lowtide
