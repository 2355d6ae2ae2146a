#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/memory/offsets.h"

namespace lowtide {

// The free and the taken blocks of some segments of PyTorch's CUDA allocator, kept from its events.
// Ranges are of addresses. Events about any other memory are ignored.
class SegmentMap {
 public:
  void add_segment(ByteRange segment);
  // `bytes` is what was asked for. The allocator rounds that up, and adds a small remainder.
  void allocate(Bytes address, Bytes bytes);
  void free(Bytes address);

  // In order of address.
  [[nodiscard]] std::vector<ByteRange> holes() const;
  [[nodiscard]] bool is_empty() const { return taken_.empty(); }

 private:
  std::map<Bytes, Bytes> holes_, taken_;  // From the beginning to the end.
  std::vector<Bytes> segment_starts_;     // Holes do not merge across these.
};

}  // namespace lowtide
