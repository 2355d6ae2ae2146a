#include "orttraining/memory/cuda_pool.h"

#ifdef LOWTIDE_CUDA_HEADERS
#include <c10/core/AllocatorConfig.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "core/memory/segment_map.h"
#include "orttraining/profiler/placeholders.h"

namespace lowtide {
namespace {

using c10::CachingDeviceAllocator::TraceEntry;

// Only its virtual methods are called, so nothing of CUDA is linked.
c10::cuda::CUDACachingAllocator::CUDAAllocator& caching_allocator() {
  return *static_cast<c10::cuda::CUDACachingAllocator::CUDAAllocator*>(
      c10::GetAllocator(c10::kCUDA));
}

// The driver needs some of the card for each kernel that it loads, and each library for its
// handles.
constexpr Bytes kLeftToDriver = Bytes{32} << 20;

thread_local std::vector<BlockEvent>* recorded_events = nullptr;

void record_event(const TraceEntry& entry) {
  const bool allocates = entry.action_ == TraceEntry::ALLOC;
  if (recorded_events == nullptr || !(allocates || entry.action_ == TraceEntry::FREE_REQUESTED))
    return;
  recorded_events->push_back(
      {static_cast<Bytes>(entry.addr_), allocates ? static_cast<Bytes>(entry.size_) : 0});
}

class NativePool;

// PyTorch reports events with its own lock held, so no allocator call may wait for that lock while
// this mutex is held.
struct PoolRegistry {
  std::mutex mutex;  // Also guards each pool's map.
  std::vector<NativePool*> pools;
};

PoolRegistry& pool_registry() {
  static auto* const registry = new PoolRegistry;  // Tensors are freed as the process exits.
  return *registry;
}

class NativePool final : public CudaPool {
 public:
  explicit NativePool(c10::Stream stream)
      : stream_(stream),
        device_(stream.device_index()),
        sentinel_stream_(c10::impl::VirtualGuardImpl(c10::kCUDA)
                             .getStreamFromGlobalPool(stream.device(), /*isHighPriority=*/true)) {
    static std::once_flag once;
    std::call_once(once, [] { caching_allocator().attachAllocatorTraceTracker(&observe_all); });
    caching_allocator().createOrIncrefPool(device_, id_);
    const std::scoped_lock lock(pool_registry().mutex);
    pool_registry().pools.push_back(this);
  }

  ~NativePool() override {
    {
      const std::scoped_lock lock(pool_registry().mutex);
      std::erase(pool_registry().pools, this);
    }
    if (!is_released()) release();
  }

  // The segment stays in the pool's cache when its first block is freed.
  bool reserve(Bytes bytes) {
    const c10::StreamGuard on_stream(stream_);
    if (!try_claim()) return false;
    const auto done = c10::make_scope_exit([&] { unclaim(); });
    route(true);
    const profiler::Placeholder all(caching_allocator(), bytes);
    segment_ = {all.address(), all.end()};
    return !is_empty();
  }

  [[nodiscard]] c10::Stream stream() const override { return stream_; }
  [[nodiscard]] ByteRange segment() const override { return segment_; }
  [[nodiscard]] bool is_released() const override { return state_ == State::kReleased; }

  [[nodiscard]] std::vector<ByteRange> holes() const override {
    const std::scoped_lock lock(pool_registry().mutex);
    return map_.holes();
  }

  [[nodiscard]] bool is_empty() const override {
    const std::scoped_lock lock(pool_registry().mutex);
    return map_.is_empty();
  }

  bool try_claim() override { return change_from_idle(State::kClaimed); }

  void unclaim() override {
    route(false);
    if (!has_sentinel_.exchange(true)) place_sentinel();
    state_ = State::kIdle;
  }

  void route(bool is_on) override {
    if (is_on == is_routing_) return;
    is_routing_ = is_on;
    auto& allocator = caching_allocator();
    if (is_on) {
      allocator.setUseOnOOM(device_, id_, false);  // Borrowing routes too, which may not nest.
      allocator.beginAllocateToPool(
          device_, id_,
          [thread = std::this_thread::get_id(), own = stream_.native_handle()](void* stream) {
            return stream == own && std::this_thread::get_id() == thread;
          });
    } else {
      allocator.endAllocateToPool(device_, id_);
      allocator.releasePool(device_, id_);  // Beginning had counted one more user.
      allocator.setUseOnOOM(device_, id_, true);
    }
  }

 private:
  enum class State : std::uint8_t { kIdle, kClaimed, kReleased };

  // PyTorch counts its own ids up from one.
  static c10::MempoolId_t next_id() {
    static std::atomic<c10::CaptureId_t> latest = c10::CaptureId_t{1} << 62;
    return {0, ++latest};
  }

  static void observe_all(const TraceEntry& entry) {
    const std::scoped_lock lock(pool_registry().mutex);
    for (NativePool* pool : pool_registry().pools) {
      if (pool->device_ == entry.device_) pool->observe(entry);
    }
  }

  void observe(const TraceEntry& entry) {
    const auto address = static_cast<Bytes>(entry.addr_);
    const auto bytes = static_cast<Bytes>(entry.size_);
    if (entry.action_ == TraceEntry::ALLOC) {
      map_.allocate(address, bytes);
    } else if (entry.action_ == TraceEntry::FREE_COMPLETED) {
      map_.free(address);
    } else if (entry.action_ == TraceEntry::SEGMENT_ALLOC) {
      const bool is_large = bytes > 2 * kLargestSmallBlock;
      if (entry.mempool_ == id_ && is_large) map_.add_segment({address, address + bytes});
    } else if (entry.action_ == TraceEntry::SEGMENT_FREE && entry.stream_ == sentinel_handle_) {
      has_sentinel_ = false;
    }
    // Without a sentinel nothing could free the pool, so it goes as soon as its last tensor has.
    if (!has_sentinel_ && map_.is_empty() && segment_.size() > 0 &&
        change_from_idle(State::kReleased)) {
      release();
    }
  }

  // Emptying PyTorch's cache spares private pools that are in use, and calls no hook. So an unused
  // segment is left in that cache. The event of its being freed comes before the allocator turns to
  // the released pools, and under a lock that is recursive.
  void place_sentinel() {
    sentinel_handle_ = sentinel_stream_.native_handle();
    const c10::StreamGuard on_stream(sentinel_stream_);
    try {
      const profiler::Placeholder block(caching_allocator(), cuda_block_bytes(1));
    } catch (const c10::Error&) {
      has_sentinel_ = false;
    }
  }

  bool change_from_idle(State state) {
    State expected = State::kIdle;
    return state_.compare_exchange_strong(expected, state);
  }

  void release() {
    caching_allocator().setUseOnOOM(device_, id_, false);
    caching_allocator().releasePool(device_, id_);
  }

  c10::Stream stream_;
  c10::DeviceIndex device_;
  c10::MempoolId_t id_ = next_id();
  ByteRange segment_;
  SegmentMap map_;
  std::atomic<State> state_ = State::kIdle;
  bool is_routing_ = false;
  c10::Stream sentinel_stream_;
  std::atomic<void*> sentinel_handle_ = this;  // No stream's, until there is a sentinel.
  std::atomic<bool> has_sentinel_ = false;
};

}  // namespace

bool can_make_cuda_pool(c10::Device device) {
  using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
  const auto is_set = [](std::size_t divisions) { return divisions > 1; };
  return device.is_cuda() && device.has_index() && caching_allocator().name() == "native" &&
         caching_allocator().isEnabled() && !Config::use_expandable_segments() &&
         Config::max_split_size() == SIZE_MAX &&
         std::ranges::none_of(Config::roundup_power2_divisions(), is_set);
}

bool is_capturing(c10::Stream stream) {
  // PyTorch has loaded the driver. The call returns 0 on success, and the status 0 means none.
  static const auto ask = reinterpret_cast<int (*)(void* stream, int* status)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuStreamIsCapturing"));
  int status = 0;
  return ask(stream.native_handle(), &status) == 0 && status != 0;
}

BlockRecorder::BlockRecorder(c10::Device device) : outer_(recorded_events) {
  if (!can_make_cuda_pool(device)) return;
  static std::once_flag once;
  std::call_once(once, [] { caching_allocator().attachAllocatorTraceTracker(&record_event); });
  recorded_events = &events_;
}

BlockRecorder::~BlockRecorder() {
  recorded_events = outer_;
}

std::shared_ptr<CudaPool> make_cuda_pool(c10::Stream stream, Bytes bytes) {
  auto pool = std::make_shared<NativePool>(stream);
  return pool->reserve(bytes) ? pool : nullptr;
}

double allowed_fraction(c10::Device device) {
  return caching_allocator().getMemoryFraction(device.index());
}

void set_allowed_fraction(c10::Device device, double fraction) {
  caching_allocator().setMemoryFraction(fraction, device.index());
}

Bytes card_bytes(c10::Device device) {
  return static_cast<Bytes>(caching_allocator().getMemoryInfo(device.index()).second);
}

FreeDeviceMemory free_device_memory(c10::Stream stream) {
  auto& allocator = caching_allocator();
  const c10::DeviceIndex device = stream.device_index();
  const auto [free, total] = allocator.getMemoryInfo(device);
  auto allowed =
      static_cast<Bytes>(allocator.getMemoryFraction(device) * static_cast<double>(total));
  FreeDeviceMemory memory;
  for (const auto& segment : allocator.snapshot({0, 0}, /*include_traces=*/false).segments) {
    if (segment.device != device) continue;
    allowed -= static_cast<Bytes>(segment.total_size);
    if (!segment.is_large || segment.stream != stream.native_handle() ||
        segment.owner_private_pool_id != c10::MempoolId_t{0, 0}) {
      continue;
    }
    for (const auto& block : segment.blocks) {
      if (!block.active) memory.cached.push_back(static_cast<Bytes>(block.size));
    }
  }
  memory.unreserved =
      std::max<Bytes>(std::min(allowed, static_cast<Bytes>(free) - kLeftToDriver), 0);
  return memory;
}

}  // namespace lowtide

#else

namespace lowtide {

bool can_make_cuda_pool(c10::Device /*device*/) {
  return false;
}

bool is_capturing(c10::Stream /*stream*/) {
  return false;
}

BlockRecorder::BlockRecorder(c10::Device /*device*/) {}
BlockRecorder::~BlockRecorder() = default;

std::shared_ptr<CudaPool> make_cuda_pool(c10::Stream /*stream*/, Bytes /*bytes*/) {
  return nullptr;
}

double allowed_fraction(c10::Device /*device*/) {
  return 1;
}

void set_allowed_fraction(c10::Device /*device*/, double /*fraction*/) {}

Bytes card_bytes(c10::Device /*device*/) {
  return INT64_MAX;
}

FreeDeviceMemory free_device_memory(c10::Stream /*stream*/) {
  return {};
}

}  // namespace lowtide

#endif
