#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "core/ir/expr.h"

// The budget planner's problem, free of graphs: tasks that read and write buffers.
namespace lowtide::budget {

using BufferId = int;
using TaskId = int;
inline constexpr int kAbsent = -1;

// Time in whole units, so that sums are exact. The tasks together take about 2^36.
using Ticks = std::int64_t;

// No plan takes more than this many times as long as the fastest one.
inline constexpr int kMaxSlowdown = 4;
// The last 1% of memory that a plan saves costs at most about this many percent of time.
inline constexpr int kMaxExchangeRate = 10;

// One storage. It lives from each run of its writer to the last read before the next such run.
struct Buffer {
  Bytes bytes = 0;
  bool kept = false;        // Its writer never runs again for its sake.
  bool recomputed = false;  // No task after the turn reads a copy from before the turn.
  bool held = false;        // The turn reads it, and that copy stays to the end.
  // It has no writer. If a task reads it after the turn, it takes memory from the turn to the end.
  bool snapshot = false;
};

struct Task {
  std::vector<BufferId> reads, writes;  // Each buffer once.
  // Among the reads. Those that die here give their memory to the writes.
  std::vector<BufferId> overwrites;
  // Among the reads. Each is copied while this task runs if a later repeat reads it too.
  std::vector<BufferId> shields;
  std::vector<TaskId> after;  // Their first runs come before this one's.
  double seconds = 0;
  Bytes scratch = 0;
  bool repeatable = false;
};

// Tasks are in a valid order. Two of them are markers that no first run may pass: the turn, which
// reads what the forward pass returns, and the last task, which reads what the step leaves behind.
struct Problem {
  std::vector<Buffer> buffers;
  std::vector<Task> tasks;
  TaskId turn = kAbsent;
  // Every order peaks above this. Savings are judged as shares of the rest.
  Bytes fixed = 0;
};

// The order in which tasks run, markers included. A task that appears again is a repeat.
using Sequence = std::vector<TaskId>;

// A problem, with what the searches derive from it. The problem must outlive it.
struct Model {
  // Throws Error if the problem breaks one of the rules above.
  explicit Model(const Problem& problem);

  [[nodiscard]] Bytes bytes(BufferId buffer) const { return buffers[buffer].bytes; }
  [[nodiscard]] Ticks ticks_of(const Sequence& sequence) const;
  // Does not depend on the order of the runs.
  [[nodiscard]] double seconds_of(const Sequence& sequence) const;
  [[nodiscard]] Sequence given_order() const;

  const std::vector<Buffer>& buffers;
  const std::vector<Task>& tasks;
  TaskId turn;
  TaskId end;
  Bytes fixed;
  std::vector<Ticks> ticks;                // By task; at least 1.
  std::vector<std::vector<TaskId>> needs;  // By task: the writers of its reads, and its `after`.
  std::vector<TaskId> writer;              // By buffer.
  std::vector<bool> rebuildable;           // By buffer: its writer may run again for its sake.
};

// Counts steps of search, which limit it where a clock would not repeat, and polls now and then.
class Effort {
 public:
  explicit Effort(std::function<void()> poll) : poll_(std::move(poll)) {}

  void spend(std::int64_t steps) {
    spent_ += steps;
    pass(steps);
  }
  // For work that is cached. If it counted, results would depend on what was asked before.
  void pass(std::int64_t steps) {
    until_poll_ -= steps;
    if (until_poll_ > 0) return;
    until_poll_ = kPollInterval;
    if (poll_) poll_();
  }
  [[nodiscard]] std::int64_t spent() const { return spent_; }

 private:
  static constexpr std::int64_t kPollInterval = 20'000;

  std::function<void()> poll_;
  std::int64_t spent_ = 0;
  std::int64_t until_poll_ = 0;
};

}  // namespace lowtide::budget
