#pragma once

#include <c10/core/Allocator.h>

#include "core/ir/expr.h"

namespace lowtide::profiler {

// A block that holds no tensor, and is allocated only to keep other allocations out of a range.
// Meters and profiles leave such blocks out; PyTorch's own statistics count them.
class Placeholder {
 public:
  // The allocator must give exactly `bytes`.
  Placeholder(c10::Allocator& allocator, Bytes bytes);
  Placeholder(Placeholder&&) = default;
  Placeholder& operator=(Placeholder&&) = delete;
  ~Placeholder();

  [[nodiscard]] Bytes address() const { return reinterpret_cast<std::intptr_t>(block_.get()); }
  [[nodiscard]] Bytes end() const { return address() + bytes_; }

  // This thread is allocating or freeing one.
  static bool is_changing();
  static Bytes bytes_now(c10::DeviceIndex device);
  static Bytes bytes_ever(c10::DeviceIndex device);

 private:
  c10::DataPtr block_;
  Bytes bytes_;
};

}  // namespace lowtide::profiler
