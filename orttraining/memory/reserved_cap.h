#pragma once

#include <c10/core/Device.h>

#include "core/ir/expr.h"

namespace lowtide {

// While one lives, PyTorch's allocator frees its cache rather than reserve more than so many bytes
// of a GPU. Where several live, the largest counts. A lower limit of the user's stays in force, and
// is back alone after the last one.
class ReservedCap {
 public:
  ReservedCap(c10::Device device, Bytes bytes);
  ReservedCap(const ReservedCap&) = delete;
  ReservedCap& operator=(const ReservedCap&) = delete;
  ~ReservedCap();

  // What the allocator may reserve without any of them.
  static Bytes uncapped_bytes(c10::Device device);

 private:
  c10::Device device_;
  Bytes bytes_;
};

}  // namespace lowtide
