#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "recompute/step/planned_call.h"

namespace lowtide {

// What the caller did with the outputs of one call, by output of its variant.
struct ObservedUsage {
  std::vector<bool> seeded, held;
  std::map<int, bool> built;  // By lazy output.
};

// What the caller allocated from the end of a call's forward to the start of its backward.
struct CallerMemory {
  Bytes peak = 0, left = 0;
};

// What to expect of a whole step's caller before a backward has been seen.
Usage first_usage(const Graph& graph);

// Expects each call of a graph to be used as the latest one was.
class UsageHistory {
 public:
  // `first` is what to expect until a backward has been seen.
  explicit UsageHistory(Usage first) : usage_(std::move(first)), built_(usage_.held.size()) {}

  [[nodiscard]] bool has_seen_backward() const { return has_seen_backward_; }
  // A size that depends on data and has no bound is taken to be the largest so far.
  [[nodiscard]] Request request(Bindings sizes, bool accumulating) const;

  void set_stepping(Stepping stepping) { usage_.stepping = std::move(stepping); }
  void note_sizes(const Graph& graph, const Bindings& actual);
  // True if that was not expected.
  bool note_backward(const Variant& variant, ObservedUsage observed);
  // Comes after note_backward(), and gives the same. The largest of the latest steps counts.
  bool note_caller(const PlannedCall& call, const Bindings& sizes, CallerMemory measured);

 private:
  struct CallerSample {
    Bytes between = 0, beside = 0;
    std::optional<double> copies;  // Unknown if the outputs were lazy.
  };

  std::deque<CallerSample> callers_;
  Usage usage_;  // By captured output, as is `built_`.
  std::vector<bool> built_;
  Bindings largest_;
  bool has_seen_backward_ = false;
};

}  // namespace lowtide
