#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "recompute/budget/problem.h"

// Random problems, and slow but plain ways to judge a solution.
namespace lowtide::budget::test {

// The standard distributions differ between libraries; the engine does not.
class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}
  int below(int limit) { return static_cast<int>(engine_() % limit); }
  bool one_in(int odds) { return below(odds) == 0; }

 private:
  std::mt19937 engine_;
};

inline bool has(const std::vector<int>& ids, int id) {
  return std::ranges::count(ids, id) > 0;
}

// A forward half, and a backward half that reads it roughly in reverse. `exotic` adds demands,
// held buffers, snapshots and shields.
inline Problem random_problem(int count, int seed, bool exotic) {
  Dice dice(seed);
  Problem problem{.turn = (count + 1) / 2};
  const auto add_buffer = [&](Buffer buffer) {
    buffer.bytes = dice.one_in(4) ? 40 + dice.below(60) : 1 + dice.below(30);
    problem.buffers.push_back(buffer);
    return static_cast<BufferId>(problem.buffers.size()) - 1;
  };
  const BufferId snapshot = exotic ? add_buffer({.snapshot = true}) : kAbsent;
  Task end;
  for (TaskId t = 0; t <= count; ++t) {
    Task task;
    const auto read_from = [&](TaskId writer) {
      const std::vector<BufferId>& made = problem.tasks[std::clamp(writer, 0, t - 1)].writes;
      if (made.empty()) return;
      const BufferId b = made[dice.below(static_cast<int>(made.size()))];
      if (!has(task.reads, b)) task.reads.push_back(b);
    };
    if (t == problem.turn) {
      if (exotic) read_from(dice.below(t));
      for (const BufferId b : task.reads) problem.buffers[b].held = dice.one_in(2);
      problem.tasks.push_back(task);
      continue;
    }
    if (t > 0 && !dice.one_in(6)) read_from(t == problem.turn + 1 ? t - 2 : t - 1);
    if (t > 0 && dice.one_in(3)) read_from(t - 1 - dice.below(4));
    if (t > 0 && dice.one_in(12)) read_from(dice.below(t));
    if (t > problem.turn) read_from(2 * problem.turn - t - dice.below(2));
    if (t > 0 && dice.one_in(8)) task.after = {dice.below(t)};
    if (!task.reads.empty() && dice.one_in(5)) task.overwrites = {task.reads.front()};
    if (exotic && t > problem.turn && dice.one_in(8)) task.shields = task.reads;
    task.repeatable = t < problem.turn && !dice.one_in(10);
    if (exotic && task.repeatable && dice.one_in(6)) task.reads.push_back(snapshot);
    for (int i = dice.one_in(6) ? 2 : 1; i > 0; --i) {
      const bool kept = exotic && dice.one_in(15);
      const bool recomputed = exotic && task.repeatable && !kept && dice.one_in(12);
      task.writes.push_back(add_buffer({.kept = kept, .recomputed = recomputed}));
    }
    if (t > problem.turn && dice.one_in(8)) end.reads.push_back(task.writes.back());
    task.seconds = 1 + dice.below(20);
    task.scratch = dice.one_in(6) ? dice.below(40) : 0;
    problem.tasks.push_back(task);
  }
  problem.tasks.push_back(end);
  return problem;
}

// Whether the first runs are in a valid order, and only repeatable tasks run again.
inline bool is_valid(const Problem& problem, const Sequence& sequence) {
  std::set<TaskId> done;
  std::set<BufferId> written;
  for (const TaskId t : sequence) {
    const Task& task = problem.tasks[t];
    if (done.contains(t) && !task.repeatable) return false;
    if (!done.contains(t) && (t > problem.turn) != done.contains(problem.turn)) return false;
    for (const TaskId earlier : task.after) {
      if (!done.contains(earlier)) return false;
    }
    for (const BufferId b : task.reads) {
      if (!written.contains(b) && !problem.buffers[b].snapshot) return false;
    }
    done.insert(t);
    written.insert(task.writes.begin(), task.writes.end());
  }
  return done.size() == problem.tasks.size() && sequence.back() + 1 == std::ssize(problem.tasks);
}

// The positions after `at` that read the copy of `b` which is current there.
inline std::vector<int> later_readers(const Problem& problem, const Sequence& sequence, BufferId b,
                                      int at) {
  std::vector<int> readers;
  for (++at; at < std::ssize(sequence) && !has(problem.tasks[sequence[at]].writes, b); ++at) {
    if (has(problem.tasks[sequence[at]].reads, b)) readers.push_back(at);
  }
  return readers;
}

inline int first_position(const Sequence& sequence, TaskId task) {
  return static_cast<int>(std::ranges::find(sequence, task) - sequence.begin());
}

inline bool meets_demands(const Problem& problem, const Sequence& sequence) {
  const int turn = first_position(sequence, problem.turn);
  for (BufferId b = 0; b < std::ssize(problem.buffers); ++b) {
    if (problem.buffers[b].recomputed && !later_readers(problem, sequence, b, turn).empty()) {
      return false;
    }
  }
  return true;
}

// By position. Adds up every copy of every buffer.
inline std::vector<Bytes> naive_levels(const Problem& problem, const Sequence& sequence) {
  const auto count = static_cast<int>(sequence.size());
  const int turn = first_position(sequence, problem.turn);
  std::vector<Bytes> levels(count);
  std::vector<Bytes> written(count);
  std::vector<Bytes> overwritten(count);
  for (int at = 0; at < count; ++at) {
    const Task& task = problem.tasks[sequence[at]];
    levels[at] += task.scratch;
    for (const BufferId b : task.writes) {
      const Bytes bytes = problem.buffers[b].bytes;
      const std::vector<int> readers = later_readers(problem, sequence, b, at);
      const int last = readers.empty() ? at : readers.back();
      const bool stays = problem.buffers[b].held && has(readers, turn);
      for (int i = at; i <= (stays ? count - 1 : last); ++i) levels[i] += bytes;
      written[at] += bytes;
      if (!stays && has(problem.tasks[sequence[last]].overwrites, b)) overwritten[last] += bytes;
    }
    for (const BufferId b : task.shields) {
      const auto is_repeat = [&](int i) { return first_position(sequence, sequence[i]) < i; };
      if (std::ranges::any_of(later_readers(problem, sequence, b, at), is_repeat)) {
        levels[at] += problem.buffers[b].bytes;
      }
    }
    levels[at] -= std::min(written[at], overwritten[at]);
  }
  for (BufferId b = 0; b < std::ssize(problem.buffers); ++b) {
    if (!problem.buffers[b].snapshot || later_readers(problem, sequence, b, turn).empty()) continue;
    for (int i = turn; i < count; ++i) levels[i] += problem.buffers[b].bytes;
  }
  return levels;
}

inline Bytes naive_peak(const Problem& problem, const Sequence& sequence) {
  return std::ranges::max(naive_levels(problem, sequence));
}

// The least time within `budget`, over every way to run a task or to free a buffer. For a problem
// that is not exotic.
inline std::optional<double> exhaustive_seconds(const Problem& problem, Bytes budget) {
  using Set = std::uint32_t;
  const auto set_of = [](const std::vector<int>& ids) {
    Set set = 0;
    for (const int id : ids) set |= Set{1} << id;
    return set;
  };
  const auto bytes_of = [&](Set set) {
    Bytes bytes = 0;
    for (BufferId b = 0; set >> b != 0; ++b) bytes += (set >> b & 1) * problem.buffers[b].bytes;
    return bytes;
  };
  const auto end = static_cast<TaskId>(problem.tasks.size()) - 1;
  std::set<std::tuple<double, Set, Set>> open = {{0, 0, 0}};
  std::set<std::pair<Set, Set>> closed;
  while (!open.empty()) {
    const auto [seconds, done, live] = open.extract(open.begin()).value();
    if (done >> end != 0) return seconds;
    if (!closed.emplace(done, live).second) continue;
    for (Set one = 1; one <= live; one <<= 1) {
      if ((live & one) != 0) open.emplace(seconds, done, live & ~one);
    }
    for (TaskId t = 0; t <= end; ++t) {
      const Task& task = problem.tasks[t];
      const Set self = Set{1} << t;
      Set earlier = set_of(task.after);
      if (t > problem.turn) earlier |= Set{1} << problem.turn;
      if (t == problem.turn || t == end) earlier = self - 1;
      if ((earlier & ~done) != 0 || (set_of(task.reads) & ~live) != 0) continue;
      if ((done & self) != 0 && !task.repeatable) continue;
      const Set writes = set_of(task.writes);
      for (const Set spent : {Set{0}, set_of(task.overwrites)}) {
        const Bytes reused = std::min(bytes_of(spent), bytes_of(writes));
        if (bytes_of(live | writes) + task.scratch - reused > budget) continue;
        open.emplace(seconds + task.seconds, done | self, (live | writes) & ~spent);
      }
    }
  }
  return std::nullopt;
}

}  // namespace lowtide::budget::test
