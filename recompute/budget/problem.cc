#include "recompute/budget/problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"

namespace lowtide::budget {
namespace {

constexpr double kTotalTicks = 0x1p36;
// Leaves room for sums over several copies of every buffer.
constexpr double kMaxTotalBytes = 0x1p58;

void require(bool condition, const char* fault) {
  if (!condition) throw Error(concat("cannot plan: ", fault));
}

}  // namespace

Model::Model(const Problem& problem)
    : buffers(problem.buffers),
      tasks(problem.tasks),
      turn(problem.turn),
      end(static_cast<TaskId>(tasks.size()) - 1),
      fixed(problem.fixed),
      needs(tasks.size()),
      writer(buffers.size(), kAbsent),
      rebuildable(buffers.size()) {
  require(0 <= turn && turn < end, "the turn is not among the tasks");
  const auto exists = [&](BufferId b) { return 0 <= b && b < std::ssize(buffers); };
  double total_seconds = 0;
  double total_bytes = 0;
  for (TaskId t = 0; t <= end; ++t) {
    const Task& task = tasks[t];
    require(std::isfinite(task.seconds) && task.seconds >= 0, "a time is negative or not finite");
    require(task.scratch >= 0, "a workspace is negative");
    total_seconds += task.seconds;
    total_bytes += static_cast<double>(task.scratch);
    for (const TaskId earlier : task.after) {
      require(0 <= earlier && earlier < t, "a task must follow a later one");
      needs[t].push_back(earlier);
    }
    for (const BufferId b : task.reads) {
      require(exists(b), "a task reads a buffer that does not exist");
      if (buffers[b].snapshot) continue;
      require(writer[b] != kAbsent, "a buffer is read before it is written");
      needs[t].push_back(writer[b]);
    }
    for (const BufferId b : task.writes) {
      require(exists(b), "a task writes a buffer that does not exist");
      require(writer[b] == kAbsent && !buffers[b].snapshot, "a buffer is written twice");
      writer[b] = t;
      rebuildable[b] = task.repeatable && !buffers[b].kept;
    }
  }
  for (BufferId b = 0; b < std::ssize(buffers); ++b) {
    require(bytes(b) >= 0, "a size is negative");
    require(!buffers[b].recomputed || rebuildable[b], "a buffer to recompute cannot be rebuilt");
    total_bytes += static_cast<double>(bytes(b));
  }
  require(total_bytes < kMaxTotalBytes && std::isfinite(total_seconds), "the step is too large");
  for (const Task& task : tasks) {
    const double share =
        total_seconds > 0 ? task.seconds / total_seconds : 1 / static_cast<double>(tasks.size());
    ticks.push_back(std::max<Ticks>(1, std::llround(share * kTotalTicks)));
  }
}

Ticks Model::ticks_of(const Sequence& sequence) const {
  Ticks total = 0;
  for (const TaskId t : sequence) total += ticks[t];
  return total;
}

double Model::seconds_of(const Sequence& sequence) const {
  std::vector<int> runs(tasks.size());
  for (const TaskId t : sequence) ++runs[t];
  double total = 0;
  for (TaskId t = 0; t <= end; ++t) total += runs[t] * tasks[t].seconds;
  return total;
}

Sequence Model::given_order() const {
  Sequence sequence(tasks.size());
  std::iota(sequence.begin(), sequence.end(), 0);
  return sequence;
}

}  // namespace lowtide::budget
