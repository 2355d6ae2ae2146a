#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>

#include "core/memory/bucket_pool.h"

namespace lowtide {

// Copies whole storages between one NVIDIA GPU and the pinned host memory that it allocates. A copy
// begins after all earlier copies and all kernels launched so far. So host memory may be given to
// another copy as soon as its last one has been started.
class CopyEngine final : public MemorySource {
 public:
  // Launching and awaiting a smaller copy takes about as long as the copy.
  static constexpr Bytes kLeastBytes = Bytes{1} << 20;

  // Holds the device's storage. Kernels that are launched after its destruction wait for the copy,
  // so the storage can be neither read nor reused too early.
  class Copy {
   public:
    Copy(c10::Storage storage, c10::Stream kernels, c10::Event ended)
        : storage_(std::move(storage)), kernels_(kernels), ended_(std::move(ended)) {}
    Copy(const Copy&) = delete;
    Copy& operator=(const Copy&) = delete;
    ~Copy();

   private:
    c10::Storage storage_;
    c10::Stream kernels_;
    c10::Event ended_;
  };
  enum class Direction : std::uint8_t { kStore, kFetch };

  explicit CopyEngine(c10::Device device);

  void* allocate(Bytes bytes) override;
  void release(void* data) noexcept override;

  [[nodiscard]] std::unique_ptr<Copy> start(Direction direction, c10::Storage storage, void* host);
  // Makes one copy, and waits for it.
  double seconds_to_copy(Direction direction, const c10::Storage& storage, void* host);

 private:
  // Stores run in forward and fetches in backward, so one stream serves both, and keeps their
  // order.
  c10::Stream copies_;
};

}  // namespace lowtide
