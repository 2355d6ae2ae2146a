#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/error.h"
#include "core/ir/expr.h"

namespace lowtide {

// A pool's source refused, or its capacity would be passed. Nothing has been allocated.
class AllocationError : public Error {
 public:
  using Error::Error;
};

// Where a pool's memory comes from.
class MemorySource {
 public:
  MemorySource() = default;
  MemorySource(const MemorySource&) = delete;
  MemorySource& operator=(const MemorySource&) = delete;
  virtual ~MemorySource() = default;

  // Throws AllocationError.
  virtual void* allocate(Bytes bytes) = 0;
  // Must first wait for any queued work that uses the memory.
  virtual void release(void* data) noexcept = 0;
};

enum class Rounding : std::uint8_t {
  kExact,      // For weights and other long-lived buffers, which go back to the source when freed.
  kBuckets,    // For passing buffers: a power of two, kept for the next request of that bucket.
  kRecurring,  // For buffers whose sizes come back in each step: exact, and kept.
};

struct PoolStatistics {
  Bytes requested = 0;  // What the live blocks were asked for.
  Bytes allocated = 0;  // The same, after rounding.
  Bytes reserved = 0;   // The same, with the free blocks that the pool keeps.
  std::int64_t source_allocations = 0;
};

// ONNX Runtime's bucketized allocator. Reuse is last in, first out within one bucket, and blocks
// are never split. Thread-safe. Its blocks keep it alive, so it must be made by make_shared.
class BucketPool : public std::enable_shared_from_this<BucketPool> {
 public:
  static constexpr Bytes kSmallestBucket = Bytes{64} << 10;
  static constexpr Bytes kExactUnit = 4;
  static constexpr Bytes kMaxRequest = Bytes{1} << 62;

  struct Return {
    void operator()(void* data) const noexcept { pool->take_back(data, *this); }

    std::shared_ptr<BucketPool> pool;
    Bytes requested, bytes;
    bool is_kept;
  };
  using Block = std::unique_ptr<void, Return>;

  // Reserved bytes never pass `capacity`: free blocks go back to the source first.
  explicit BucketPool(std::shared_ptr<MemorySource> source,
                      Bytes capacity = std::numeric_limits<Bytes>::max());
  BucketPool(const BucketPool&) = delete;
  BucketPool& operator=(const BucketPool&) = delete;
  ~BucketPool();

  // The default starts as kExact, since weights come first.
  void set_default_rounding(Rounding rounding);
  // Throws AllocationError. An exact request of just a bucket's size is pooled too.
  Block allocate(Bytes bytes, std::optional<Rounding> rounding = {});
  // Gives the free blocks back to the source.
  void trim();
  [[nodiscard]] PoolStatistics statistics() const;

 private:
  void take_back(void* data, const Return& block) noexcept;
  void* reserve(Bytes bytes);
  void release_free_blocks();

  std::shared_ptr<MemorySource> source_;
  Bytes capacity_;
  mutable std::mutex mutex_;
  Rounding rounding_ = Rounding::kExact;
  std::map<Bytes, std::vector<void*>> free_;  // By bucket size.
  PoolStatistics statistics_;
};

}  // namespace lowtide
