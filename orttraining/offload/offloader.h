#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/memory/block_cache.h"
#include "core/memory/link.h"
#include "orttraining/offload/copy_engine.h"

namespace lowtide {

// All but `reserved` are sums over the calls since the last reset.
struct OffloadStatistics {
  Bytes offloaded = 0;        // What was copied to the host.
  Bytes requested = 0;        // Of host memory: the planned sizes, which may be upper bounds.
  Bytes allocated = 0;        // The blocks that held them.
  Bytes reserved = 0;         // Pinned now, with the blocks that are kept for later calls.
  std::int64_t pinnings = 0;  // Since the start.
  Bytes streamed = 0;         // What was fetched of weights.
};

// One wrapper's copy engines and host memory. All of its graphs share it. Thread-safe.
class Offloader {
 public:
  struct Settings {
    std::optional<Bytes> limit;  // For each device. If absent, `share` of the free host memory.
    std::function<Bytes()> free_host_bytes;  // This process's share. Called with no lock held.
    double share = 0.5;
  };

  // What one device's transfers use.
  struct Lane {
    std::shared_ptr<CopyEngine> engine;
    std::shared_ptr<BucketPool> pool;
    std::shared_ptr<BlockCache> blocks;
  };

  explicit Offloader(Settings settings);

  // Has no capacity on a CPU, at a limit of zero, and after a failure. The first call measures the
  // link with up to `spare` bytes of the device. If a plan has `demanded` offload, a lack is noted.
  Link link(c10::Device device, Bytes spare, bool demanded);
  // Throws AllocationError if link() has never offered one.
  Lane lane(c10::Device device);
  [[nodiscard]] Bytes free_host_bytes() const { return settings_.free_host_bytes(); }

  // These three serve streamed weights, whatever the limit on offload is. Where pinning fails they
  // go on without it, with one warning.
  std::shared_ptr<CopyEngine> engine(c10::Device device);
  void pin(const at::Tensor& weight, c10::Device device);
  // Host memory with the layout of a gradient that is dense.
  at::Tensor host_twin(const at::Tensor& gradient);

  // Ends offload for good, with a warning.
  void give_up(const std::string& reason);

  void count(const OffloadStatistics& call);
  void reset_statistics();
  [[nodiscard]] OffloadStatistics statistics() const;
  std::vector<std::string> take_warnings();

 private:
  struct Route {
    Lane lane;
    Link link;
    Bytes probe = 0;  // The size that the link was measured with.
  };

  struct Streaming {
    std::shared_ptr<CopyEngine> engine;
    std::shared_ptr<BucketPool> gradients;
  };

  [[nodiscard]] Route open(c10::Device device);
  Streaming streaming(c10::Device device);
  void stop_pinning(const AllocationError& error);

  const Settings settings_;
  mutable std::mutex mutex_;
  std::unordered_map<c10::Device, Route> routes_;
  std::unordered_map<c10::Device, Streaming> streaming_;
  std::atomic<bool> pins_ = true;  // Weights and their gradients.
  bool has_failed_ = false;
  bool has_explained_ = false;  // Why there is no link.
  OffloadStatistics statistics_;
  std::vector<std::string> warnings_;
};

}  // namespace lowtide
