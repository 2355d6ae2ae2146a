#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>

#include "core/memory/bucket_pool.h"

namespace lowtide {

// Copies whole storages between one NVIDIA GPU and host memory, on a stream for each direction. A
// copy begins after the earlier ones in its direction and all kernels launched so far.
class CopyEngine final : public MemorySource, public std::enable_shared_from_this<CopyEngine> {
 public:
  // Launching and awaiting a smaller copy takes about as long as the copy.
  static constexpr Bytes kLeastBytes = Bytes{1} << 20;

  // Holds the device's storage. Kernels that are launched after its destruction wait for the copy,
  // so the storage can be neither read nor reused too early.
  class Copy {
   public:
    Copy(c10::Storage storage, c10::Stream kernels, std::shared_ptr<const c10::Event> ended)
        : storage_(std::move(storage)), kernels_(kernels), ended_(std::move(ended)) {}
    Copy(const Copy&) = delete;
    Copy& operator=(const Copy&) = delete;
    ~Copy();

    // The host may wait for this, and then read or change its side of the copy.
    [[nodiscard]] const std::shared_ptr<const c10::Event>& ended() const { return ended_; }

   private:
    c10::Storage storage_;
    c10::Stream kernels_;
    std::shared_ptr<const c10::Event> ended_;
  };
  enum class Direction : std::uint8_t { kStore, kFetch };

  explicit CopyEngine(c10::Device device);

  void* allocate(Bytes bytes) override;
  void release(void* data) noexcept override;

  // Pins a storage on the host where it lies, for as long as it has that memory. Throws
  // AllocationError.
  void pin(const c10::Storage& storage);

  [[nodiscard]] std::unique_ptr<Copy> start(Direction direction, c10::Storage storage, void* host);
  // Later stores wait for all earlier fetches, so that host memory can pass to another call.
  void join_directions();
  // Makes one copy, and waits for it.
  double seconds_to_copy(Direction direction, const c10::Storage& storage, void* host);

 private:
  struct Pinned;

  [[nodiscard]] c10::Stream stream_for(Direction direction) const {
    return direction == Direction::kStore ? stores_ : fetches_;
  }
  void wait_for_copies() const;

  c10::Stream stores_, fetches_;
};

}  // namespace lowtide
