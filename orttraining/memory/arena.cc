#include "orttraining/memory/arena.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace lowtide {
namespace {

// In one hole, PyTorch's best fit was seen to need up to 1.27 times a step's peak.
constexpr double kRoomForBestFit = 1.5;
// A pool that has been outgrown once is made this much larger than is needed.
constexpr double kRoomToGrow = 1.25;
constexpr Bytes kPoolUnit = Bytes{2} << 20;
constexpr std::size_t kMaxLayouts = 16;

struct Arenas {
  std::mutex mutex;
  std::unordered_map<c10::Device, std::weak_ptr<Arena>> by_device;
};

Arenas& arenas() {
  static Arenas all;
  return all;
}

Bytes total_bytes(const std::vector<ByteRange>& ranges) {
  return std::transform_reduce(ranges.begin(), ranges.end(), Bytes{0}, std::plus<>(),
                               std::mem_fn(&ByteRange::size));
}

}  // namespace

std::shared_ptr<Arena> Arena::of(c10::Device device) {
  const std::scoped_lock lock(arenas().mutex);
  std::weak_ptr<Arena>& known = arenas().by_device[device];
  std::shared_ptr<Arena> arena = known.lock();
  if (!arena) known = arena = std::make_shared<Arena>(device);
  return arena;
}

Bytes Arena::fragment_bytes(c10::Device device) {
  const std::shared_ptr<Arena> arena = of(device);
  const std::scoped_lock lock(arena->mutex_);
  if (!arena->pool_ || arena->pool_->is_released()) return 0;
  const Bytes free = total_bytes(arena->holes());
  return free == arena->pool_->segment().size() ? 0 : free;
}

ArenaLease Arena::lease(const std::shared_ptr<const ArenaPlan>& plan, Bytes limit) {
  const std::scoped_lock lock(mutex_);
  if (!can_make_cuda_pool(device_)) pool_.reset();
  if (!can_make_cuda_pool(device_)) return {};
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  if (pool_ && (pool_->is_released() || pool_->stream() != stream)) pool_.reset();
  if (!pool_ && !plan->layout) return {};

  const auto is_roomy = [&] {
    return std::ranges::any_of(holes(), [&](ByteRange hole) {
      return static_cast<double>(hole.size()) >=
             kRoomForBestFit * static_cast<double>(plan->allocated_peak);
    });
  };
  if (pool_ && is_roomy()) return {pool_};
  const Bytes needed = plan->layout ? plan->layout->bytes : plan->peak;
  const Bytes most = std::max(limit - plan->beside, needed);
  if (!pool_) {
    reserve(stream, needed, plan->beside);
  } else if (pool_->is_empty() && (wanted_ < needed || pool_->segment().size() > most)) {
    reserve(stream, std::min(static_cast<Bytes>(kRoomToGrow * static_cast<double>(needed)), most),
            plan->beside);
  }
  // Following a layout fills every hole, which PyTorch counts as allocated.
  if (!pool_ || total_bytes(holes()) > most) return {pool_};
  return {pool_, layout_for(plan)};
}

void Arena::reserve(c10::Stream stream, Bytes bytes, Bytes beside) {
  pool_.reset();
  wanted_ = bytes;
  c10::getDeviceAllocator(device_.type())->emptyCache();
  const Bytes unreserved = free_device_memory(stream).unreserved;
  bytes = std::min(bytes, unreserved - beside) / kPoolUnit * kPoolUnit;
  if (bytes < kSmallestArena / 2) throw CardTooSmall(unreserved);
  pool_ = make_cuda_pool(stream, bytes);
}

std::vector<ByteRange> Arena::holes() const {
  const ByteRange segment = pool_->segment();
  std::vector<ByteRange> offsets;
  for (const ByteRange hole : pool_->holes()) {
    if (!segment.contains(hole)) continue;
    offsets.push_back({hole.begin - segment.begin, hole.end - segment.begin});
  }
  return offsets;
}

std::shared_ptr<const ArenaLayout> Arena::layout_for(const std::shared_ptr<const ArenaPlan>& plan) {
  std::vector<ByteRange> free = holes();
  if (plan->layout && !free.empty() && free.front().contains({0, plan->layout->bytes})) {
    return {plan, &*plan->layout};
  }
  for (const KnownLayout& known : layouts_) {
    if (known.plan == plan && known.holes == free) return known.layout;
  }
  Bytes unreserved = 0;
  std::optional<ArenaLayout> layout = lay_out(plan->blocks, free, [&] {
    FreeDeviceMemory memory = free_device_memory(pool_->stream());
    unreserved = memory.unreserved;
    memory.cached.push_back(std::max<Bytes>(unreserved - plan->beside, 0));
    return std::move(memory.cached);
  });
  if (!layout) {
    const Bytes available = total_bytes(free) + unreserved;
    if (available >= plan->peak) return nullptr;  // The holes are too scattered, and nothing more.
    if (pool_->is_empty()) pool_.reset();
    throw CardTooSmall(available);
  }
  if (layouts_.size() == kMaxLayouts) layouts_.pop_front();
  layouts_.push_back({plan, std::move(free), std::make_shared<ArenaLayout>(std::move(*layout))});
  return layouts_.back().layout;
}

}  // namespace lowtide
