#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <functional>
#include <memory>

#include "orttraining/profiler/memory_change.h"

namespace lowtide {

// Is called on the thread that allocates or frees, one call at a time, with a lock held: it must
// neither make nor free a tensor.
using MemoryListener = std::function<void(MemoryChange)>;

// While it lives, tells a listener of each change in one device's allocated bytes, from any thread.
//
// Watches do not use c10's MemoryReportingInfoBase. That has one slot per thread, which
// torch.profiler must own.
class MemoryWatch {
 public:
  MemoryWatch() = default;
  MemoryWatch(const MemoryWatch&) = delete;
  MemoryWatch& operator=(const MemoryWatch&) = delete;
  virtual ~MemoryWatch() = default;

  // Delivers any change that has happened and that the listener has not yet heard of.
  virtual void flush() {}
};

// Reports every allocation of the CPU allocator. A free is reported if the block was allocated
// while some watch was open; the size of any other is unknown.
std::unique_ptr<MemoryWatch> watch_host(MemoryListener listener);

// Makes the size of an older block known, so that its free is reported.
void watch_older_host_block(c10::DataPtr& block, Bytes bytes);

// Reads the counters of an accelerator's caching allocator before and after every operator, nested
// ones too. It resets none of them. `device` must have an index.
std::unique_ptr<MemoryWatch> watch_device(c10::Device device, MemoryListener listener);

}  // namespace lowtide
