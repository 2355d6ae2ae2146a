#include "orttraining/offload/offloader.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "orttraining/executor/kernel_scope.h"

namespace lowtide {
namespace {

constexpr Bytes kLargestProbe = Bytes{32} << 20;
constexpr Bytes kProbeGrowth = 4;  // The link is measured again once a probe can be so much larger.
constexpr int kProbes = 4;
// A block may take this much of the free host memory. Pinning more could get the process killed.
constexpr double kMaxShareOfFree = 0.9;

double measure_rate(CopyEngine& engine, CopyEngine::Direction direction,
                    const c10::Storage& storage, void* host) {
  double best = HUGE_VAL;
  for (int i = 0; i < kProbes; ++i) {
    best = std::min(best, engine.seconds_to_copy(direction, storage, host));
  }
  return static_cast<double>(storage.nbytes()) / best;
}

void measure(const Offloader::Lane& lane, c10::Device device, Bytes bytes, Link& link) {
  const KernelScope scope;
  const at::Tensor probe = at::empty({bytes}, at::TensorOptions(device).dtype(at::kByte));
  {
    const BlockCache::Loan host = lane.blocks->borrow(bytes);
    using enum CopyEngine::Direction;
    link.store_rate = measure_rate(*lane.engine, kStore, probe.storage(), host.data.get());
    link.fetch_rate = measure_rate(*lane.engine, kFetch, probe.storage(), host.data.get());
  }
  lane.blocks->trim();
}

}  // namespace

Offloader::Offloader(Settings settings) : settings_(std::move(settings)) {}

Link Offloader::link(c10::Device device, Bytes spare, bool demanded) {
  std::unique_lock lock(mutex_);
  const bool is_cpu = device.is_cpu();
  if (has_failed_ || is_cpu || settings_.limit == 0) {
    if (demanded && !std::exchange(has_explained_, true)) {
      warnings_.push_back(concat("what the plan offloads is kept instead: ",
                                 is_cpu ? "the device is the CPU" : "offload is off"));
    }
    return {};
  }
  const auto known = routes_.find(device);
  Route route = known == routes_.end() ? Route() : known->second;
  lock.unlock();

  try {
    if (!route.lane.engine) route = open(device);
    const Bytes probe = std::min({spare, kLargestProbe, route.link.capacity / 2});
    if (probe > route.probe * kProbeGrowth) {
      measure(route.lane, device, probe, route.link);
      route.probe = probe;
    }
  } catch (const AllocationError& error) {
    give_up(error.what());
    return {};
  }
  lock.lock();
  routes_.insert_or_assign(device, route);
  return route.probe > 0 ? route.link : Link();
}

Offloader::Route Offloader::open(c10::Device device) {
  const Bytes capacity =
      settings_.limit
          ? *settings_.limit
          : static_cast<Bytes>(settings_.share * static_cast<double>(settings_.free_host_bytes()));
  if (!settings_.limit && capacity <= CopyEngine::kLeastBytes) {
    throw AllocationError(
        concat("host memory is short: ", device, " can have ", capacity, " bytes"));
  }
  const auto check_room = [free_bytes = settings_.free_host_bytes](Bytes bytes) {
    const Bytes free = free_bytes();
    if (static_cast<double>(bytes) <= kMaxShareOfFree * static_cast<double>(free)) return;
    throw AllocationError(
        concat("host memory is short: ", bytes, " bytes are needed and ", free, " are free"));
  };
  const Link link{.capacity = capacity, .least_bytes = CopyEngine::kLeastBytes};
  std::shared_ptr<CopyEngine> copier = engine(device);
  auto pool = std::make_shared<BucketPool>(copier, capacity);
  pool->set_default_rounding(Rounding::kBuckets);
  auto blocks = std::make_shared<BlockCache>(pool, check_room);
  return {{std::move(copier), std::move(pool), std::move(blocks)}, link};
}

Offloader::Lane Offloader::lane(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  const auto found = routes_.find(device);
  if (found == routes_.end()) throw AllocationError(concat(device, " has no link to the host"));
  return found->second.lane;
}

Offloader::Streaming Offloader::streaming(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  Streaming& known = streaming_[device];
  if (!known.engine) {
    known.engine = std::make_shared<CopyEngine>(device);
    known.gradients = std::make_shared<BucketPool>(known.engine);
  }
  return known;
}

std::shared_ptr<CopyEngine> Offloader::engine(c10::Device device) {
  return streaming(device).engine;
}

void Offloader::pin(const at::Tensor& weight, c10::Device device) {
  const KernelScope scope;
  if (!pins_ || weight.storage().nbytes() == 0 || weight.is_pinned()) return;
  try {
    engine(device)->pin(weight.storage());
  } catch (const AllocationError& error) {
    stop_pinning(error);
  }
}

at::Tensor Offloader::host_twin(const at::Tensor& gradient) {
  const at::TensorOptions options = gradient.options().device(at::kCPU);
  try {
    if (pins_) {
      const std::shared_ptr<void> block =
          streaming(gradient.device())
              .gradients->allocate(static_cast<Bytes>(gradient.nbytes()), Rounding::kRecurring);
      return at::from_blob(
          block.get(), gradient.sizes(), gradient.strides(), [block](void* /*data*/) {}, options);
    }
  } catch (const AllocationError& error) {
    stop_pinning(error);
  }
  return at::empty_strided(gradient.sizes(), gradient.strides(), options);
}

void Offloader::stop_pinning(const AllocationError& error) {
  const std::scoped_lock lock(mutex_);
  if (!pins_.exchange(false)) return;
  warnings_.push_back(
      concat("weights are streamed from memory that is not pinned, so kernels will "
             "wait for their copies: ",
             error.what()));
}

void Offloader::give_up(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (!has_failed_) warnings_.push_back(concat("planning without offload from now on: ", reason));
  has_failed_ = has_explained_ = true;
  routes_.clear();  // Live calls keep their blocks.
}

void Offloader::count(const OffloadStatistics& call) {
  const std::scoped_lock lock(mutex_);
  statistics_.offloaded += call.offloaded;
  statistics_.streamed += call.streamed;
  statistics_.requested += call.requested;
  statistics_.allocated += call.allocated;
}

void Offloader::reset_statistics() {
  const std::scoped_lock lock(mutex_);
  statistics_ = {};
}

OffloadStatistics Offloader::statistics() const {
  const std::scoped_lock lock(mutex_);
  OffloadStatistics statistics = statistics_;
  for (const auto& [device, route] : routes_) {
    const PoolStatistics pool = route.lane.pool->statistics();
    statistics.reserved += pool.reserved;
    statistics.pinnings += pool.source_allocations;
  }
  return statistics;
}

std::vector<std::string> Offloader::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace lowtide
