#include "recompute/budget/exact_search.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <queue>
#include <tuple>
#include <unordered_map>

namespace lowtide::budget {
namespace {

constexpr int kTaskBits = 16;  // The two markers count.
constexpr int kBufferBits = 64 - kTaskBits;
constexpr std::size_t kMaxLabels = 1'000'000;

using Set = std::uint64_t;

Set bit(int member) {
  return Set{1} << member;
}

Set set_of(const std::vector<int>& members) {
  Set set = 0;
  for (const int member : members) set |= bit(member);
  return set;
}

// Builds sequences from their end, because what is live at a run follows from the later runs.
// A shortest-path search on time, in which a state is expanded again only for a lower peak.
class ExactSearch {
 public:
  explicit ExactSearch(const Model& model) : model_(model), tasks_(model.tasks.size()) {
    for (TaskId t = 0; t <= model.end; ++t) {
      const Task& task = model.tasks[t];
      tasks_[t].reads = set_of(task.reads);
      tasks_[t].writes = set_of(task.writes);
      for (const TaskId needed : model.needs[t]) tasks_[needed].followers |= bit(t);
      if (t < model.turn) tasks_[t].followers |= bit(model.turn);
      if (t > model.turn) tasks_[model.turn].followers |= bit(t);
      if (t < model.end) tasks_[t].followers |= bit(model.end);
    }
    for (BufferId b = 0; b < std::ssize(model.buffers); ++b) {
      if (model.rebuildable[b]) rebuildable_ |= bit(b);
      if (model.buffers[b].recomputed) recomputed_ |= bit(b);
      if (model.buffers[b].held) held_ |= bit(b);
      if (model.buffers[b].snapshot) snapshots_ |= bit(b);
    }
  }

  std::optional<std::vector<Sequence>> run(Effort& effort) {
    const Set all_tasks = bit(model_.end + 1) - 1;
    const Ticks max_extra = (kMaxSlowdown - 1) * model_.ticks_of(model_.given_order());
    std::vector<Sequence> front;
    push({.unplaced = all_tasks});
    while (!queue_.empty()) {
      if (labels_.size() > kMaxLabels) return std::nullopt;
      const int index = std::get<2>(queue_.top());
      queue_.pop();
      const Label label = labels_[index];
      if (!front.empty() && label.extra > max_extra) break;
      if (label.peak >= lowest_peak_ || is_dominated(label)) continue;
      expanded_[key(label)] = label.peak;
      if (label.unplaced == 0) {
        lowest_peak_ = label.peak;
        front.push_back(sequence_from(index));
        continue;
      }
      for (TaskId t = 0; t <= model_.end; ++t) expand(label, index, t);
      effort.spend(model_.end);
    }
    return front;
  }

 private:
  struct TaskSets {
    Set reads = 0, writes = 0;
    Set followers = 0;  // Tasks whose first runs come later.
  };
  // The end of a sequence.
  struct Label {
    Set unplaced = 0;  // Tasks whose first run is not in it.
    Set needed = 0;    // Buffers that it reads before it writes them.
    Ticks extra = 0;   // The time of its repeats.
    Bytes peak = 0;
    TaskId task = kAbsent;  // Its earliest run.
    int rest = kAbsent;     // The label without that run.
  };

  static Set key(const Label& label) { return label.needed << kTaskBits | label.unplaced; }

  [[nodiscard]] Bytes bytes_of(Set buffers) const {
    Bytes total = 0;
    for (; buffers != 0; buffers &= buffers - 1) total += model_.bytes(std::countr_zero(buffers));
    return total;
  }

  [[nodiscard]] bool is_dominated(const Label& label) const {
    const auto found = expanded_.find(key(label));
    return found != expanded_.end() && found->second <= label.peak;
  }

  void push(const Label& label) {
    if (label.peak >= lowest_peak_ || is_dominated(label)) return;
    queue_.emplace(label.extra, label.peak, static_cast<int>(labels_.size()));
    labels_.push_back(label);
  }

  // Puts a run of `t` in front: as its first run, and as a repeat.
  void expand(const Label& label, int index, TaskId t) {
    if ((label.unplaced & bit(t)) == 0) return;
    const TaskSets& sets = tasks_[t];
    const bool may_be_first = (sets.followers & label.unplaced) == 0;
    const bool may_repeat = (sets.writes & label.needed & rebuildable_ & ~held_) != 0 ||
                            (sets.writes & label.needed & recomputed_) != 0;
    if (!may_be_first && !may_repeat) return;
    if (t == model_.turn && (label.needed & recomputed_) != 0) return;

    // Held copies and snapshots last from the turn to the end, so they are added at the turn.
    const bool late = (label.unplaced & bit(model_.turn)) != 0;
    const Set counted = ~(snapshots_ | (late ? held_ & ~recomputed_ : 0));
    const Set dying = sets.reads & ~label.needed & counted;
    const Task& task = model_.tasks[t];
    Bytes overwritten = 0;
    for (const BufferId b : task.overwrites) overwritten += bytes_of(dying & bit(b));
    const Bytes written = bytes_of(sets.writes);
    Label next = label;
    next.needed = (label.needed | sets.reads) & ~sets.writes;
    next.task = t;
    next.rest = index;
    const Bytes level = bytes_of(next.needed & counted & ~(t == model_.turn ? held_ : 0)) +
                        written + task.scratch - std::min(written, overwritten) +
                        bytes_of(set_of(task.shields) & label.needed);
    next.peak = std::max(next.peak, level);
    if (t == model_.turn) next.peak += bytes_of(held_ | (label.needed & snapshots_));
    if (t == model_.turn || !late) next.needed &= ~snapshots_;

    if (may_be_first) {
      next.unplaced &= ~bit(t);
      push(next);
    }
    if (may_repeat) {
      next.unplaced = label.unplaced;
      next.extra += model_.ticks[t];
      push(next);
    }
  }

  [[nodiscard]] Sequence sequence_from(int index) const {
    Sequence sequence;
    for (; labels_[index].task != kAbsent; index = labels_[index].rest) {
      sequence.push_back(labels_[index].task);
    }
    return sequence;
  }

  using Entry = std::tuple<Ticks, Bytes, int>;

  const Model& model_;
  std::vector<TaskSets> tasks_;
  Set rebuildable_ = 0, recomputed_ = 0, held_ = 0, snapshots_ = 0;
  std::vector<Label> labels_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue_;
  std::unordered_map<Set, Bytes> expanded_;  // By state, the lowest peak.
  Bytes lowest_peak_ = std::numeric_limits<Bytes>::max();
};

}  // namespace

std::optional<std::vector<Sequence>> search_exactly(const Model& model, Effort& effort) {
  if (std::ssize(model.tasks) > kTaskBits || std::ssize(model.buffers) > kBufferBits) {
    return std::nullopt;
  }
  return ExactSearch(model).run(effort);
}

}  // namespace lowtide::budget
