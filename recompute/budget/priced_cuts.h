#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "recompute/budget/min_cut.h"
#include "recompute/budget/timeline.h"

namespace lowtide::budget {

// What to hold across the highest run of one timeline, at each of a range of prices for memory.
// Each cut has exactly the least "time of repeats + price * bytes held", but knows of that run
// only.
class PricedCuts {
 public:
  explicit PricedCuts(Timeline& timeline);

  // Lowers that run to `target` where it can, by following the cuts whose prices bracket it. Leaves
  // out each rebuild that would make a new peak. `timeline` must equal the constructor's.
  void seed(Timeline& timeline, Bytes target);

 private:
  struct Cut {
    std::vector<bool> redo;  // By task.
    std::vector<bool> held;  // By buffer.
    Bytes saved = 0;
  };
  struct Crossing {
    BufferId buffer;
    int entry;  // A vertex: something after the run needs the buffer.
    int edge;   // Cut if the buffer is held.
  };

  const Cut& cut(int grade);
  // Drops what the cut drops: `wholly`, or as much as the target calls for. Returns false once too
  // many steps are spent.
  bool follow(Timeline& timeline, RunId at, const Cut& cut, Bytes target, bool wholly);

  const Model& model_;
  Effort& effort_;
  int position_ = 0;  // Of the run, in the sequence.
  double highest_price_;
  FlowNetwork network_;
  std::vector<int> task_vertex_, sources_;
  std::vector<Crossing> crossings_;
  Bytes live_bytes_ = 0;
  std::int64_t steps_left_ = 0;  // For the current seed.
  std::map<int, Cut> cuts_;
};

}  // namespace lowtide::budget
