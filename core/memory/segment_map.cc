#include "core/memory/segment_map.h"

#include <algorithm>

#include "core/memory/arena_plan.h"

namespace lowtide {

void SegmentMap::add_segment(ByteRange segment) {
  segment_starts_.push_back(segment.begin);
  holes_[segment.begin] = segment.end;
}

void SegmentMap::allocate(Bytes address, Bytes bytes) {
  const auto hole = holes_.extract(address);
  if (hole.empty()) return;
  const Bytes end = address + cuda_block_bytes(bytes);
  const bool is_split = hole.mapped() - end > kLargestSmallBlock;
  taken_[address] = is_split ? end : hole.mapped();
  if (is_split) holes_[end] = hole.mapped();
}

void SegmentMap::free(Bytes address) {
  const auto block = taken_.extract(address);
  if (block.empty()) return;
  const auto joins = [&](Bytes edge) { return std::ranges::count(segment_starts_, edge) == 0; };
  Bytes end = block.mapped();
  if (joins(end) && holes_.contains(end)) end = holes_.extract(end).mapped();
  const auto after = holes_.upper_bound(address);
  const bool extends =
      joins(address) && after != holes_.begin() && std::prev(after)->second == address;
  holes_[extends ? std::prev(after)->first : address] = end;
}

std::vector<ByteRange> SegmentMap::holes() const {
  std::vector<ByteRange> ranges;
  ranges.reserve(holes_.size());
  for (const auto& [begin, end] : holes_) ranges.push_back({begin, end});
  return ranges;
}

}  // namespace lowtide
