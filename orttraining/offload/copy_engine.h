#pragma once

#include <c10/core/Device.h>
#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>

#include "core/memory/bucket_pool.h"

namespace lowtide {

// Copies whole storages between one device and the pinned host memory that it allocates. A copy
// begins after all earlier copies and all kernels launched so far. So host memory may be given to
// another copy as soon as its last one has been started.
class CopyEngine : public MemorySource {
 public:
  // Holds the device's storage. Kernels that are launched after its destruction wait for the copy,
  // so the storage can be neither read nor reused too early.
  class Copy {
   public:
    Copy() = default;
    Copy(const Copy&) = delete;
    Copy& operator=(const Copy&) = delete;
    virtual ~Copy() = default;
  };
  enum class Direction : std::uint8_t { kStore, kFetch };

  [[nodiscard]] virtual std::unique_ptr<Copy> start(Direction direction, c10::Storage storage,
                                                    void* host) = 0;
  // Blocks the caller until all copies have ended.
  virtual void synchronize() = 0;
  // A smaller storage is not worth its copies.
  [[nodiscard]] virtual Bytes least_bytes() const = 0;
};

// On a stream of its own. Its allocate() throws unless the device is NVIDIA's.
std::shared_ptr<CopyEngine> make_stream_engine(c10::Device device);

// For tests: a stand-in for a device, which copies CPU tensors on a thread.
struct ThreadEngineOptions {
  double max_delay = 0;  // Each copy first sleeps for a random time up to this, in seconds.
  std::uint32_t seed = 0;
  Bytes pinnable = INT64_MAX;  // Larger allocations fail.
  Bytes least_bytes = 0;
};
// Whatever is read before its copy has ended, or copied after it was freed, is NaN.
std::shared_ptr<CopyEngine> make_thread_engine(const ThreadEngineOptions& options);

}  // namespace lowtide
