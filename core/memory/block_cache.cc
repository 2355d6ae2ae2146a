#include "core/memory/block_cache.h"

#include <algorithm>
#include <utility>

namespace lowtide {
namespace {

// Patience grows this much with each shrinking, so that sizes that come in runs soon stop it.
constexpr std::int64_t kPatienceGrowth = 8;
constexpr Bytes kHeadroomDivisor = 4;

Bytes block_bytes(const BucketPool::Block& block) {
  return block.get_deleter().bytes;
}

}  // namespace

BlockCache::BlockCache(std::shared_ptr<BucketPool> pool, std::function<void(Bytes)> before_growth)
    : pool_(std::move(pool)), before_growth_(std::move(before_growth)) {}

BlockCache::Loan BlockCache::borrow(Bytes bytes) {
  BucketPool::Block block = take_idle(bytes);
  if (!block) block = grow(bytes);
  const Bytes size = block_bytes(block);
  auto* data = static_cast<std::byte*>(block.get());
  auto give_back = [self = shared_from_this(), block = std::move(block)](std::byte*) mutable {
    const std::scoped_lock lock(self->mutex_);
    self->idle_.push_back(std::move(block));
  };
  return {{data, std::move(give_back)}, size};
}

BucketPool::Block BlockCache::grow(Bytes bytes) {
  bool keeps_growing = false;
  {
    const std::scoped_lock lock(mutex_);
    const bool outgrows = !idle_.empty() && block_bytes(idle_.back()) < bytes;
    keeps_growing = outgrows && ++outgrown_ > 1;
  }
  trim();
  const auto allocate = [&](Bytes size) {
    if (before_growth_) before_growth_(size);
    return pool_->allocate(size, Rounding::kExact);
  };
  try {
    if (keeps_growing) return allocate(bytes + (bytes / kHeadroomDivisor));
  } catch (const AllocationError&) {  // NOLINT(bugprone-empty-catch): the exact size may still fit.
  }
  return allocate(bytes);
}

BucketPool::Block BlockCache::take_idle(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  repeats_ = std::exchange(latest_, bytes) == bytes ? repeats_ + 1 : 1;
  std::ranges::sort(idle_, {}, block_bytes);
  const auto fitting = std::ranges::lower_bound(idle_, bytes, {}, block_bytes);
  if (fitting == idle_.end()) return {};
  if (repeats_ >= patience_ &&
      block_bytes(*fitting) - bytes > (bytes / 20) + BucketPool::kExactUnit) {
    patience_ *= kPatienceGrowth;
    return {};
  }
  BucketPool::Block block = std::move(*fitting);
  idle_.erase(fitting);
  return block;
}

void BlockCache::trim() {
  const std::scoped_lock lock(mutex_);
  idle_.clear();
  pool_->trim();
}

}  // namespace lowtide
