#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>
#include <optional>

namespace lowtide {

// Times the work that is given to a device while it lives. On a GPU that is the work of the current
// stream, by the GPU's own clock, which leaves out the time that the host takes to wake up.
class Stopwatch {
 public:
  explicit Stopwatch(c10::Device device) {
    if (device.is_cpu()) return;
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    stream_->synchronize();  // Else a launch would be hidden only if the queue happened to be long.
    started_ = timed_event();
  }

  // Waits for that work.
  [[nodiscard]] double seconds() const {
    if (!stream_) return std::chrono::duration<double>(Clock::now() - start_).count();
    const c10::Event ended = timed_event();
    ended.synchronize();
    return started_->elapsedTime(ended) / 1e3;
  }

 private:
  using Clock = std::chrono::steady_clock;
  // BACKEND_DEFAULT in PyTorch 2.11. Later releases deprecate that name for TIMING.
  static constexpr auto kTiming = static_cast<c10::EventFlag>(1);

  [[nodiscard]] c10::Event timed_event() const {
    c10::Event event(stream_->device_type(), kTiming);
    event.record(*stream_);
    return event;
  }

  Clock::time_point start_ = Clock::now();
  std::optional<c10::Stream> stream_;
  std::optional<c10::Event> started_;
};

}  // namespace lowtide
