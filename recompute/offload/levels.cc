#include "recompute/offload/levels.h"

#include <algorithm>
#include <span>
#include <utility>

namespace lowtide {

Levels::Levels(std::vector<Bytes> levels)
    : own_(std::move(levels)), shared_((own_.size() + kBlock - 1) / kBlock), top_(shared_.size()) {
  for (std::size_t block = 0; block < top_.size(); ++block) update_top(block);
}

void Levels::update_top(std::size_t block) {
  const std::span rest = std::span(own_).subspan(block * kBlock);
  top_[block] = std::ranges::max(rest.first(std::min(kBlock, rest.size())));
}

Bytes Levels::highest(std::size_t begin, std::size_t end) const {
  Bytes level = 0;
  while (begin < end) {
    const bool is_whole = begin % kBlock == 0 && begin + kBlock <= end;
    level = std::max(level, is_whole ? top_[begin / kBlock] + shared_[begin / kBlock] : at(begin));
    begin += is_whole ? kBlock : 1;
  }
  return level;
}

void Levels::add(std::size_t begin, std::size_t end, Bytes bytes) {
  while (begin < end) {
    const std::size_t block = begin / kBlock;
    const std::size_t stop = std::min(end, (block + 1) * kBlock);
    if (stop - begin == kBlock) {
      shared_[block] += bytes;
    } else {
      for (std::size_t moment = begin; moment < stop; ++moment) own_[moment] += bytes;
      update_top(block);
    }
    begin = stop;
  }
}

}  // namespace lowtide
