#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "recompute/budget/priced_cuts.h"
#include "recompute/budget/problem.h"

namespace lowtide::budget {

struct Solution {
  Sequence sequence;
  Bytes peak = 0;
  double seconds = 0;
  std::int64_t steps = 0;     // Of the search that led here, from the start.
  bool seeds_compete = true;  // The priced cuts are still of use this far down.
};

// A family of solutions to one problem, in which time rises as the peak falls. The family does not
// depend on any budget, so answers are monotone; but only the part that a budget needs is computed.
//
// The search for each of its coarse members starts from the one above. The space between
// two of those is halved again and again, and each new member must lie between its two neighbours.
class Frontier {
 public:
  // The truth about a sequence, for a problem that only approximates it.
  struct Measured {
    Bytes peak = 0;
    double added_seconds = 0;  // Beyond those of its tasks.
  };
  using Measure = std::function<Measured(const Sequence&)>;

  // `problem` must outlive the frontier. An exception from `poll` leaves it usable.
  explicit Frontier(const Problem& problem, Measure measure = {}, std::function<void()> poll = {});

  // The given order, with only the repeats that the problem demands.
  const Solution& fastest();
  const Solution& smallest();
  // The fastest member that fits. Null if the budget is below the peak of smallest().
  const Solution* fit(Bytes budget);
  // Of its tasks alone.
  [[nodiscard]] double seconds_of(const Sequence& sequence) const {
    return model_.seconds_of(sequence);
  }

 private:
  struct Goal {
    Bytes target = 0;  // If it is out of reach, the lowest peak will do.
    Ticks min_ticks = 0;
    std::int64_t steps = 0;  // Spent on the way here.
  };
  struct Middle {
    std::optional<Solution> solution;
    std::int64_t steps = 0;
  };

  [[nodiscard]] Solution finish(Timeline& timeline) const;
  void add_members();
  bool add_exact_members();
  void add_last_members(Solution first);
  [[nodiscard]] bool is_worthwhile(const Solution& from, const Solution& to) const;
  [[nodiscard]] bool are_alike(const Solution& slower, const Solution& faster) const;
  const Solution& refine(Bytes budget, const Solution& below, const Solution& above);
  Solution solve(const Goal& goal, const Solution& above, const Solution* below = nullptr);

  Model model_;
  Measure measure_;
  Effort effort_;
  std::deque<Solution> coarse_;  // From the fastest down.
  bool complete_ = false;        // The last of them is the smallest.
  bool exact_ = false;           // Nothing lies between them.
  Sequence reordered_;           // What the cuts are for.
  std::optional<PricedCuts> cuts_;
  // By range of budgets, the member found for its middle.
  std::map<std::pair<Bytes, Bytes>, Middle> middles_;
};

}  // namespace lowtide::budget
