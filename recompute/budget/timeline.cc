#include "recompute/budget/timeline.h"

#include <algorithm>
#include <bit>

namespace lowtide::budget {

Timeline::Timeline(const Model& model, const Sequence& sequence, Effort& effort)
    : model_(model),
      effort_(effort),
      runs_(model.tasks.size()),
      run_counts_(model.tasks.size()),
      uses_(model.buffers.size()),
      far_reaching_(model.buffers.size()),
      late_reads_(model.buffers.size()),
      carried_(model.buffers.size()) {
  RunId first = kAbsent;
  RunId last = kAbsent;
  for (const TaskId task : sequence) {
    const RunId run = runs_[task].task == kAbsent ? task : static_cast<RunId>(runs_.size());
    if (run != task) runs_.emplace_back();
    runs_[run] = {.task = task, .previous = last};
    (last == kAbsent ? first : runs_[last].next) = run;
    last = run;
  }
  lay_out(first, sequence.size());
  for (RunId run = first; run != kAbsent; run = next(run)) record_uses(run, true);
  for (const Task& task : model.tasks) {
    for (const BufferId b : task.shields) far_reaching_[b] = 1;
    for (const BufferId b : task.writes) far_reaching_[b] = model.buffers[b].held ? 1 : 0;
  }
}

Sequence Timeline::sequence() const {
  Sequence tasks;
  for (const RunId run : slots_) {
    if (run != kAbsent) tasks.push_back(task(run));
  }
  return tasks;
}

std::vector<RunId> Timeline::repeats() const {
  std::vector<RunId> found;
  for (const RunId run : slots_) {
    if (is_repeat(run)) found.push_back(run);
  }
  return found;
}

// The index of the first use by `run` or after it.
std::size_t Timeline::position(BufferId buffer, RunId run) const {
  const std::vector<Use>& uses = uses_[buffer];
  const int slot = runs_[run].slot;
  const auto is_earlier = [&](const Use& use) { return runs_[use.run].slot < slot; };
  return (uses.size() <= 8 ? std::ranges::find_if_not(uses, is_earlier)
                           : std::ranges::partition_point(uses, is_earlier)) -
         uses.begin();
}

Timeline::Neighbours Timeline::around(BufferId buffer, RunId run) const {
  const std::vector<Use>& uses = uses_[buffer];
  const std::size_t at = position(buffer, run);
  return {at > 0 ? uses[at - 1] : Use{}, at < uses.size() ? uses[at] : Use{}};
}

RunId Timeline::source(BufferId buffer, RunId run) const {
  const TaskId writer = model_.writer[buffer];
  if (writer == kAbsent || !precedes(writer, run)) return kAbsent;
  if (run_counts_[writer] == 1) return writer;
  const std::vector<Use>& uses = uses_[buffer];
  const std::size_t start = position(buffer, run);
  std::size_t at = start - 1;
  while (uses[at].reads) --at;
  effort_.spend(static_cast<std::int64_t>(start - at) / 64);
  return uses[at].run;
}

bool Timeline::stays(BufferId buffer, RunId run) const {
  const Buffer& traits = model_.buffers[buffer];
  if (traits.snapshot) return late_reads_[buffer] > 0 || !precedes(turn(), run);
  return traits.held && !precedes(run, turn()) && precedes(source(buffer, run), turn());
}

bool Timeline::crosses(BufferId buffer, RunId run) const {
  const Use later = around(buffer, run).later;
  return later.reads && later.run != run;
}

std::vector<BufferId> Timeline::droppable(RunId run) {
  std::vector<BufferId> found;
  for (TaskId t = model_.end; t >= 0; --t) {
    if (!model_.tasks[t].repeatable || !precedes(t, run)) continue;
    for (const BufferId b : model_.tasks[t].writes) {
      if (model_.rebuildable[b] && model_.bytes(b) > 0 && crosses(b, run) && !stays(b, run)) {
        found.push_back(b);
      }
    }
  }
  effort_.spend(model_.end / 16);
  return found;
}

// `run` uses the buffer, and the copy that it uses is freed after it.
bool Timeline::dies(BufferId buffer, RunId run) const {
  const std::vector<Use>& uses = uses_[buffer];
  const std::size_t at = position(buffer, run);
  if (at + 1 < uses.size() && uses[at + 1].reads) return false;
  return !(model_.buffers[buffer].held && uses[at].reads && stays(buffer, run));
}

bool Timeline::is_reread_by_repeat(BufferId buffer, RunId run) const {
  const std::vector<Use>& uses = uses_[buffer];
  for (std::size_t at = position(buffer, run) + 1; at < uses.size() && uses[at].reads; ++at) {
    if (is_repeat(uses[at].run)) return true;
  }
  return false;
}

LevelTree::Span Timeline::span_of(RunId run) const {
  const Task& task = model_.tasks[runs_[run].task];
  Bytes written = run == turn() ? snapshot_bytes_ : 0;
  Bytes freed = 0;
  Bytes overwritten = 0;
  Bytes passing = task.scratch;
  for (const BufferId b : task.writes) {
    written += model_.bytes(b);
    if (dies(b, run)) freed += model_.bytes(b);
  }
  for (const BufferId b : task.reads) {
    if (model_.buffers[b].snapshot || !dies(b, run)) continue;
    freed += model_.bytes(b);
    overwritten += std::ranges::count(task.overwrites, b) * model_.bytes(b);
  }
  for (const BufferId b : task.shields) {
    if (is_reread_by_repeat(b, run)) passing += model_.bytes(b);
  }
  return {.net = written - freed, .top = written + passing - std::min(written, overwritten)};
}

void Timeline::invalidate(RunId run) {
  if (!runs_[run].stale) stale_.push_back(run);
  runs_[run].stale = true;
}

void Timeline::settle() {
  if (stale_.empty()) return levels_.settle();
  const std::ptrdiff_t count = std::ssize(stale_);
  for (const RunId run : stale_) {
    if (run >= std::ssize(runs_)) continue;
    runs_[run].stale = false;
    if (contains(run)) levels_.set(runs_[run].slot, span_of(run));
  }
  stale_.clear();
  levels_.settle();
  effort_.spend(count + 2);
}

Bytes Timeline::peak() {
  settle();
  return levels_.peak();
}

RunId Timeline::peak_run() {
  settle();
  return slots_[levels_.peak_slot()];
}

Bytes Timeline::level(RunId run) {
  return level_before(run) + levels_.at(runs_[run].slot).top;
}

Bytes Timeline::level_before(RunId run) {
  settle();
  return levels_.before(runs_[run].slot);
}

Bytes Timeline::highest(RunId first, RunId last) {
  settle();
  effort_.spend(1);
  return levels_.highest(runs_[first].slot, runs_[last].slot);
}

RunId Timeline::insert(TaskId task, RunId before) {
  const auto run = static_cast<RunId>(runs_.size());
  runs_.push_back({.task = task});
  link(run, before);
  journal_.push_back({run, kAbsent, true});
  return run;
}

void Timeline::erase(RunId repeat) {
  journal_.push_back({repeat, next(repeat), false});
  unlink(repeat);
}

void Timeline::move(RunId run, RunId before) {
  erase(run);
  link(run, before);
  journal_.push_back({run, kAbsent, false});
}

void Timeline::undo(std::size_t mark) {
  for (; journal_.size() > mark; journal_.pop_back()) {
    const Edit& edit = journal_.back();
    if (edit.was_before != kAbsent) {
      link(edit.run, edit.was_before);
    } else {
      unlink(edit.run);
      if (edit.created) runs_.pop_back();
    }
  }
}

void Timeline::link(RunId run, RunId before) {
  const RunId after = previous(before);
  runs_[run].previous = after;
  runs_[run].next = before;
  runs_[before].previous = run;
  if (after != kAbsent) runs_[after].next = run;
  find_slot(run);
  record_uses(run, true);
}

void Timeline::unlink(RunId run) {
  record_uses(run, false);
  Run& gone = runs_[run];
  runs_[gone.next].previous = gone.previous;
  if (gone.previous != kAbsent) runs_[gone.previous].next = gone.next;
  slots_[gone.slot] = kAbsent;
  levels_.set(gone.slot, {});
  gone.slot = kAbsent;
}

void Timeline::record_uses(RunId run, bool add) {
  const TaskId t = task(run);
  run_counts_[t] += add ? 1 : -1;
  ticks_ += add ? model_.ticks[t] : -model_.ticks[t];
  for (const BufferId b : model_.tasks[t].reads) record_use(b, {run, true}, add);
  for (const BufferId b : model_.tasks[t].writes) record_use(b, {run, false}, add);
  invalidate(run);
  effort_.spend(1);
}

void Timeline::record_use(BufferId buffer, Use use, bool add) {
  const Buffer& traits = model_.buffers[buffer];
  if (traits.snapshot) {
    if (!precedes(turn(), use.run)) return;
    late_reads_[buffer] += add ? 1 : -1;
    if (late_reads_[buffer] != (add ? 1 : 0)) return;
    snapshot_bytes_ += add ? traits.bytes : -traits.bytes;
    return invalidate(turn());
  }
  std::vector<Use>& uses = uses_[buffer];
  const auto at = static_cast<std::ptrdiff_t>(position(buffer, use.run));
  if (add) {
    uses.insert(uses.begin() + at, use);
  } else {
    uses.erase(uses.begin() + at);
  }
  effort_.spend((std::ssize(uses) - at) / 4096);
  if (at > 0) invalidate(uses[at - 1].run);
  if (far_reaching_[buffer] != 0) {
    for (const Use& other : uses) invalidate(other.run);
  }
  if (traits.recomputed) {
    const int carried = around(buffer, next(turn())).later.reads ? 1 : 0;
    carried_count_ += carried - carried_[buffer];
    carried_[buffer] = carried;
  }
}

// Where its neighbours leave no gap, spreads out the smallest stretch around them that is sparse
// enough. Longer stretches must be sparser, which makes this rare (a packed-memory array).
void Timeline::find_slot(RunId run) {
  const int high = runs_[next(run)].slot;
  const int low = previous(run) == kAbsent ? -1 : runs_[previous(run)].slot;
  if (high - low > 1) {
    runs_[run].slot = (low + high) / 2;
    slots_[runs_[run].slot] = run;
    return;
  }
  const auto depth = static_cast<int>(std::bit_width(slots_.size()));
  for (int shift = 3;; ++shift) {
    const int count = std::min(1 << shift, static_cast<int>(slots_.size()));
    const int first = high / count * count;
    const auto used =
        count - std::count(slots_.begin() + first, slots_.begin() + first + count, kAbsent) + 1;
    if (used * 10 * depth <= std::int64_t{count} * (9 * depth - 4 * shift)) {
      return spread(first, count, run);
    }
    if (count == std::ssize(slots_)) {
      RunId head = run;
      while (previous(head) != kAbsent) head = previous(head);
      return lay_out(head, used);
    }
  }
}

// Spaces out the runs in `count` slots from `first`, among which `run` belongs.
void Timeline::spread(int first, int count, RunId run) {
  std::vector<std::pair<RunId, LevelTree::Span>> moved;
  for (int slot = first; slot < first + count; ++slot) {
    if (slots_[slot] == kAbsent) continue;
    if (slots_[slot] == next(run)) moved.emplace_back(run, LevelTree::Span{});
    moved.emplace_back(slots_[slot], levels_.at(slot));
    slots_[slot] = kAbsent;
    levels_.set(slot, {});
  }
  for (std::int64_t i = 0; i < std::ssize(moved); ++i) {
    const auto slot = static_cast<int>(first + (2 * i + 1) * count / (2 * std::ssize(moved)));
    runs_[moved[i].first].slot = slot;
    slots_[slot] = moved[i].first;
    levels_.set(slot, moved[i].second);
  }
  effort_.spend(count / 8);
}

void Timeline::lay_out(RunId first, std::size_t count) {
  slots_.assign(std::bit_ceil(std::max<std::size_t>(3 * count, 16)), kAbsent);
  levels_ = LevelTree(static_cast<int>(slots_.size()));
  std::size_t i = 0;
  for (RunId run = first; run != kAbsent; run = next(run), ++i) {
    runs_[run].slot = static_cast<int>((2 * i + 1) * slots_.size() / (2 * count));
    slots_[runs_[run].slot] = run;
    invalidate(run);
  }
}

}  // namespace lowtide::budget
