#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>

#include "orttraining/profiler/allocation_meter.h"

namespace lowtide {

// Times the work that is queued on a device while it lives, and follows what that allocates.
class Stopwatch {
 public:
  struct Reading {
    double seconds;
    Bytes peak;
  };

  explicit Stopwatch(c10::Device device) : device_(device), meter_(device), start_(when_idle()) {}

  [[nodiscard]] Reading read() const {
    return {std::chrono::duration<double>(when_idle() - start_).count(), meter_.peak_bytes()};
  }

 private:
  [[nodiscard]] std::chrono::steady_clock::time_point when_idle() const {
    if (!device_.is_cpu())
      c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).synchronize();
    return std::chrono::steady_clock::now();
  }

  c10::Device device_;
  AllocationMeter meter_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace lowtide
