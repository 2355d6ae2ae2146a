#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "recompute/budget/edits.h"
#include "recompute/budget/timeline.h"

namespace lowtide::budget {

// A buffer that could be dropped at some run, as last estimated.
struct Offer {
  BufferId buffer = kAbsent;
  Ticks cost = 0;
  Bytes gain = 0;
  double price = 0;  // Cost per byte.

  // Bytes beyond `excess` are worth nothing.
  [[nodiscard]] double price_for(Bytes excess) const {
    return static_cast<double>(cost) / static_cast<double>(std::min(gain, excess));
  }
};

// Cheapest first.
void sort_offers(std::vector<Offer>& offers);

// Brings a timeline's true peak down to a target, greedily and one high point at a time.
class Repair {
 public:
  Repair(Timeline& timeline, Bytes target);

  // Returns whether the peak now fits. If not, it is as low as it got within the two limits.
  bool run(Ticks max_ticks, std::int64_t max_steps);

  std::optional<Offer> offer(BufferId buffer, RunId at);
  // For all that cross `at`, cheapest first.
  std::vector<Offer> offers(RunId at);

  // Takes offers until the level at `at` fits, or it has taken `max_count`, and returns how many.
  // `offers` is sorted, or is what an earlier call left of such a list.
  int lower(RunId at, std::vector<Offer>& offers, Ticks max_ticks, int max_count);

  // Drops the buffer at `at`, unless that fails to lower the level or makes another peak as high.
  bool drop(BufferId buffer, RunId at);

 private:
  bool try_rebuild(BufferId buffer, RunId at, RunId before);

  Timeline& timeline_;
  Bytes target_;
  double max_price_;
  std::int64_t deadline_ = std::numeric_limits<std::int64_t>::max();
  Rebuilder rebuilder_;
};

}  // namespace lowtide::budget
