#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "recompute/budget/level_tree.h"
#include "recompute/budget/problem.h"

namespace lowtide::budget {

// Names one run of a task for as long as it is in its timeline, wherever it is moved.
using RunId = int;

// A sequence that can be edited, and that knows its memory level at every run. An edit takes
// logarithmic time and can be undone. Whoever edits must keep each first run ahead of its readers.
class Timeline {
 public:
  // A read or write of a buffer.
  struct Use {
    RunId run = kAbsent;
    bool reads = false;
  };
  struct Neighbours {
    Use earlier;  // The last use before a run.
    Use later;    // The first use by that run or after it.
  };

  Timeline(const Model& model, const Sequence& sequence, Effort& effort);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] Effort& effort() const { return effort_; }
  [[nodiscard]] Sequence sequence() const;
  [[nodiscard]] std::vector<RunId> repeats() const;
  [[nodiscard]] Ticks ticks() const { return ticks_; }
  // False if a buffer that must be recomputed is carried over the turn.
  [[nodiscard]] bool meets_demands() const { return carried_count_ == 0; }

  [[nodiscard]] bool contains(RunId run) const {
    return run < std::ssize(runs_) && runs_[run].slot != kAbsent;
  }
  [[nodiscard]] TaskId task(RunId run) const { return runs_[run].task; }
  [[nodiscard]] bool is_repeat(RunId run) const { return run > model_.end; }
  [[nodiscard]] RunId next(RunId run) const { return runs_[run].next; }
  [[nodiscard]] RunId previous(RunId run) const { return runs_[run].previous; }
  [[nodiscard]] bool precedes(RunId a, RunId b) const { return runs_[a].slot < runs_[b].slot; }
  // A first run has the id of its task.
  [[nodiscard]] RunId turn() const { return model_.turn; }

  [[nodiscard]] Neighbours around(BufferId buffer, RunId run) const;
  // The run that wrote the copy which a read at `run` sees.
  [[nodiscard]] RunId source(BufferId buffer, RunId run) const;
  // A read at `run` would see the copy that stays to the end, or a snapshot that is taken already.
  [[nodiscard]] bool stays(BufferId buffer, RunId run) const;
  // The buffer is read after `run`, from a copy made before it, and `run` does not use it.
  [[nodiscard]] bool crosses(BufferId buffer, RunId run) const;
  // The rebuildable buffers that cross `run` and would free memory there, latest written first.
  [[nodiscard]] std::vector<BufferId> droppable(RunId run);

  [[nodiscard]] Bytes peak();
  [[nodiscard]] RunId peak_run();
  [[nodiscard]] Bytes level(RunId run);
  [[nodiscard]] Bytes level_before(RunId run);
  [[nodiscard]] Bytes highest(RunId first, RunId last);  // Both ends are inclusive.

  RunId insert(TaskId task, RunId before);  // Adds a repeat.
  void erase(RunId repeat);
  void move(RunId run, RunId before);

  [[nodiscard]] std::size_t mark() const { return journal_.size(); }
  void undo(std::size_t mark);

 private:
  struct Run {
    TaskId task = kAbsent;
    int slot = kAbsent;
    RunId previous = kAbsent;
    RunId next = kAbsent;
    bool stale = false;
  };
  struct Edit {
    RunId run;
    RunId was_before;  // kAbsent if the edit linked the run.
    bool created;
  };

  [[nodiscard]] std::size_t position(BufferId buffer, RunId run) const;
  [[nodiscard]] bool dies(BufferId buffer, RunId run) const;
  [[nodiscard]] bool is_reread_by_repeat(BufferId buffer, RunId run) const;
  [[nodiscard]] LevelTree::Span span_of(RunId run) const;

  void link(RunId run, RunId before);
  void unlink(RunId run);
  void record_uses(RunId run, bool add);
  void record_use(BufferId buffer, Use use, bool add);
  void find_slot(RunId run);
  void spread(int first, int count, RunId run);
  void lay_out(RunId first, std::size_t count);
  void invalidate(RunId run);
  void settle();

  const Model& model_;
  Effort& effort_;
  std::vector<Run> runs_;
  std::vector<int> run_counts_;         // By task.
  std::vector<RunId> slots_;            // In order, with gaps for insertions.
  std::vector<std::vector<Use>> uses_;  // By buffer, in order. Empty for a snapshot.
  // By buffer: the level at one of its uses depends on more than the next use.
  std::vector<std::uint8_t> far_reaching_;
  std::vector<int> late_reads_;        // By snapshot: its reads after the turn.
  std::vector<std::uint8_t> carried_;  // By buffer: against its demand.
  int carried_count_ = 0;
  Bytes snapshot_bytes_ = 0;
  Ticks ticks_ = 0;
  LevelTree levels_;
  std::vector<RunId> stale_;
  std::vector<Edit> journal_;
};

}  // namespace lowtide::budget
