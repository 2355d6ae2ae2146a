#include "core/memory/bucket_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace lowtide {
namespace {

Bytes bucket_for(Bytes bytes) {
  const auto least = static_cast<std::uint64_t>(std::max(bytes, BucketPool::kSmallestBucket));
  return static_cast<Bytes>(std::bit_ceil(least));
}

}  // namespace

BucketPool::BucketPool(std::shared_ptr<MemorySource> source, Bytes capacity)
    : source_(std::move(source)), capacity_(capacity) {}

BucketPool::~BucketPool() {
  release_free_blocks();
}

void BucketPool::set_default_rounding(Rounding rounding) {
  const std::scoped_lock lock(mutex_);
  rounding_ = rounding;
}

BucketPool::Block BucketPool::allocate(Bytes bytes, std::optional<Rounding> rounding) {
  if (bytes < 0 || bytes > kMaxRequest) {
    throw AllocationError(concat("cannot allocate ", bytes, " bytes"));
  }
  const std::scoped_lock lock(mutex_);
  const Bytes size = rounding.value_or(rounding_) == Rounding::kBuckets
                         ? bucket_for(bytes)
                         : (std::max<Bytes>(bytes, 1) + kExactUnit - 1) / kExactUnit * kExactUnit;
  void* data = nullptr;
  if (const auto bucket = free_.find(size); bucket != free_.end() && !bucket->second.empty()) {
    data = bucket->second.back();
    bucket->second.pop_back();
  } else {
    data = reserve(size);
  }
  statistics_.requested += bytes;
  statistics_.allocated += size;
  const bool is_kept =
      size == bucket_for(bytes) || rounding.value_or(rounding_) == Rounding::kRecurring;
  return {data, Return{shared_from_this(), bytes, size, is_kept}};
}

void* BucketPool::reserve(Bytes bytes) {
  if (bytes > capacity_ - statistics_.allocated) {
    throw AllocationError(concat(bytes, " bytes beside the ", statistics_.allocated,
                                 " in use would pass the limit of ", capacity_));
  }
  if (bytes > capacity_ - statistics_.reserved) release_free_blocks();
  void* data = nullptr;
  try {
    data = source_->allocate(bytes);
  } catch (const AllocationError&) {
    if (statistics_.reserved == statistics_.allocated) throw;
    release_free_blocks();
    data = source_->allocate(bytes);
  }
  statistics_.reserved += bytes;
  ++statistics_.source_allocations;
  return data;
}

void BucketPool::take_back(void* data, const Return& block) noexcept {
  const auto& [pool, requested, bytes, is_kept] = block;
  const std::scoped_lock lock(mutex_);
  statistics_.requested -= requested;
  statistics_.allocated -= bytes;
  if (is_kept) {
    free_[bytes].push_back(data);
    return;
  }
  source_->release(data);
  statistics_.reserved -= bytes;
}

void BucketPool::trim() {
  const std::scoped_lock lock(mutex_);
  release_free_blocks();
}

void BucketPool::release_free_blocks() {
  for (const auto& [size, blocks] : std::exchange(free_, {})) {
    for (void* data : blocks) source_->release(data);
    statistics_.reserved -= size * std::ssize(blocks);
  }
}

PoolStatistics BucketPool::statistics() const {
  const std::scoped_lock lock(mutex_);
  return statistics_;
}

}  // namespace lowtide
