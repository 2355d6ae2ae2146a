#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/memory/bucket_pool.h"

namespace lowtide {

// Lends each live call one block of exactly its size, and keeps that block for later calls, since
// pinning memory is slow. Thread-safe. Its loans keep it alive, so it must be made by make_shared.
class BlockCache : public std::enable_shared_from_this<BlockCache> {
 public:
  struct Loan {
    std::shared_ptr<std::byte> data;
    Bytes bytes = 0;  // May be more than was asked for.
  };

  // `before_growth` gets the size of each new block, and may refuse it by throwing. No lock is held
  // while it runs.
  explicit BlockCache(std::shared_ptr<BucketPool> pool,
                      std::function<void(Bytes)> before_growth = {});

  // Takes the smallest idle block that is large enough, unless calls have settled on a size for
  // which it is over 5% too large. Otherwise frees the idle blocks for a new one, which gets a
  // quarter to spare if sizes keep growing. Throws AllocationError.
  Loan borrow(Bytes bytes);
  // Frees the idle blocks, and the pool's.
  void trim();

 private:
  BucketPool::Block grow(Bytes bytes);
  BucketPool::Block take_idle(Bytes bytes);

  std::shared_ptr<BucketPool> pool_;
  std::function<void(Bytes)> before_growth_;
  std::mutex mutex_;
  std::vector<BucketPool::Block> idle_;
  int outgrown_ = 0;           // How often a block was too small.
  Bytes latest_ = 0;           // The size last asked for,
  std::int64_t repeats_ = 0;   // and how often in a row.
  std::int64_t patience_ = 2;  // So many repeats count as settled.
};

}  // namespace lowtide
