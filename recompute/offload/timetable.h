#pragma once

#include <memory>
#include <vector>

#include "core/schedule/schedule.h"
#include "recompute/offload/gaps.h"

namespace lowtide {

// When each storage of one schedule leaves the device and comes back.
class Timetable {
 public:
  // `slack` is the memory beyond the lowest possible peak that may be spent, on copies that run
  // beside the kernels and on storages that stay. Where it is too little, kernels wait.
  Timetable(std::shared_ptr<const Gaps> gaps, const Link& link, Bytes slack);

  // For ever more slack, from none up.
  static std::vector<Timetable> ladder(const std::shared_ptr<const Gaps>& gaps, const Link& link);
  // The one beyond which memory is better spent on recomputing less.
  static const Timetable& balanced(const std::vector<Timetable>& ladder);

  [[nodiscard]] Bytes peak() const { return peak_; }         // As simulate() gives it.
  [[nodiscard]] double seconds() const { return seconds_; }  // What it adds to the step.
  [[nodiscard]] std::vector<Transfer> transfers() const;

  // With as many activations staying on the device as `budget` allows, the latest first.
  [[nodiscard]] Timetable thinned(Bytes budget) const;

 private:
  struct Trip {
    const Gap* gap = nullptr;
    std::size_t release = 0, fetch = 0;
    bool stores = false;  // The host has no copy yet.
    bool is_cancelled = false;
  };

  void cancel_short_trips(Bytes cap, Bytes slack);
  void cancel_what_fits(Bytes cap);
  bool try_cancel(Trip& trip, Bytes cap);
  void find_stores();
  [[nodiscard]] std::vector<std::size_t> hidden_releases() const;
  void advance_fetches(Bytes cap, const std::vector<std::size_t>& releases);
  void delay_releases(Bytes cap, const std::vector<std::size_t>& releases);
  void finish();
  [[nodiscard]] double span(const Trip& trip) const;
  [[nodiscard]] std::vector<Trip*> shortest_first();

  std::shared_ptr<const Gaps> gaps_;
  Link link_;
  Levels levels_;
  std::vector<Trip> trips_;  // In the order of their gaps.
  Bytes peak_ = 0;
  double seconds_ = 0;
};

}  // namespace lowtide
