#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "recompute/segments/segmented_step.h"

namespace lowtide {

// What is known of a call before its Python has run.
struct CallShape {
  std::vector<std::int64_t> sizes;  // Of all its tensor arguments, one after the other.
  bool accumulating = false;        // As in Usage.
  std::string module;               // The path of the one that is called.
  // By how much another run of the same step may take more, as when another thread frees buffers.
  Bytes jitter = 0;

  // A call of this shape takes at least as much memory as one of that.
  [[nodiscard]] bool covers(const CallShape& other) const;
  bool operator==(const CallShape&) const = default;
};

// The traces of one wrapper's segmented steps, and its budget's verdict on each.
class TraceHistory {
 public:
  static constexpr std::size_t kMaxTraces = 64;

  struct Verdict {
    std::optional<BudgetError> refusal;  // The step took too much even at its leanest.
    std::string warning;                 // It took too much, and later ones will take less.
  };

  explicit TraceHistory(std::shared_ptr<BudgetState> budget) : budget_(std::move(budget)) {}

  SegmentedStep::Setup setup_for(const CallShape& shape);
  // Takes the trace of a step whose backward has ended.
  Verdict record(const CallShape& shape, StepTrace trace, bool ran_leanest);

 private:
  struct Entry {
    CallShape shape;
    StepTrace trace;
    int revisions = 0;
  };

  std::list<Entry>::iterator nearest_to(const CallShape& shape);

  std::shared_ptr<BudgetState> budget_;
  bool segments_vary_ = false;  // Between calls of one shape.
  std::mutex mutex_;
  std::list<Entry> entries_;  // The most recently used first.
};

// Budgets from the smallest that a first step meets, each with the seconds of later steps.
std::vector<std::pair<Bytes, double>> budget_curve(const StepTrace& trace, int points,
                                                   Bytes floor = 0);

// For a budget that the trace's measured peak exceeds.
BudgetError refusal_of(const StepTrace& trace, Bytes budget);

}  // namespace lowtide
