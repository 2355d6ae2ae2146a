#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <memory>
#include <vector>

#include "core/memory/arena_plan.h"

namespace lowtide {

// A private pool of PyTorch's CUDA allocator, with one large segment for one stream. Its blocks are
// ordinary ones, which may outlive it. Any allocation on that stream that finds no memory elsewhere
// borrows from it, and PyTorch frees it with the rest of its cache while it is empty.
class CudaPool {
 public:
  CudaPool() = default;
  CudaPool(const CudaPool&) = delete;
  CudaPool& operator=(const CudaPool&) = delete;
  virtual ~CudaPool() = default;

  [[nodiscard]] virtual c10::Stream stream() const = 0;
  // The addresses of that segment. A request that finds no hole adds a further one.
  [[nodiscard]] virtual ByteRange segment() const = 0;
  // The free blocks of all its large segments, in order of address.
  [[nodiscard]] virtual std::vector<ByteRange> holes() const = 0;
  [[nodiscard]] virtual bool is_empty() const = 0;
  // PyTorch's cache was emptied, and took the segment along.
  [[nodiscard]] virtual bool is_released() const = 0;

  // For one thread at a time. False if another has it, or it is released.
  [[nodiscard]] virtual bool try_claim() = 0;
  virtual void unclaim() = 0;
  // While on, the claiming thread allocates from the pool, and nothing borrows from it.
  virtual void route(bool is_on) = 0;
};

// PyTorch's native allocator is in use, and splits blocks as it does by default. With expandable
// segments it does not fragment, and needs no pool.
bool can_make_cuda_pool(c10::Device device);

// The stream is being recorded as a CUDA graph, whose blocks must come from the graph's own pool.
bool is_capturing(c10::Stream stream);

// Null if the segment has gone to another pool. Throws if out of memory.
std::shared_ptr<CudaPool> make_cuda_pool(c10::Stream stream, Bytes bytes);

// While it lives, lists what this thread allocates and frees, unless the device can have no pool.
class BlockRecorder {
 public:
  explicit BlockRecorder(c10::Device device);
  BlockRecorder(const BlockRecorder&) = delete;
  BlockRecorder& operator=(const BlockRecorder&) = delete;
  ~BlockRecorder();

  [[nodiscard]] const std::vector<BlockEvent>& events() const { return events_; }

 private:
  std::vector<BlockEvent> events_;
  std::vector<BlockEvent>* outer_ = nullptr;
};

// The most that PyTorch's allocator may reserve on a GPU, as a share of the card.
double allowed_fraction(c10::Device device);
void set_allowed_fraction(c10::Device device, double fraction);
Bytes card_bytes(c10::Device device);

// What a stream can allocate outside all private pools.
struct FreeDeviceMemory {
  Bytes unreserved = 0;       // On the card, within the process's limit.
  std::vector<Bytes> cached;  // The sizes of the allocator's large free blocks.
};
// The device must be one for which can_make_cuda_pool() holds.
FreeDeviceMemory free_device_memory(c10::Stream stream);

}  // namespace lowtide
