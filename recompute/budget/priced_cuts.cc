#include "recompute/budget/priced_cuts.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "recompute/budget/edits.h"

namespace lowtide::budget {
namespace {

// Prices rise by grades, from 0 to kTopGrade.
constexpr int kGradesPerDoubling = 8;
constexpr int kTopGrade = 111;
constexpr int kMaxGradeStep = 4;
constexpr int kStepsPerTask = 24;
// More than all tasks take, so such an edge is never cut.
constexpr double kNeverCut = 0x1p40;

// Drops a buffer across `at`, unless the rebuild would rise above both that run and the target.
// Buffers go latest first: dropping an earlier one then lowers both places alike. A long chain of
// rebuilds thus grows until it no longer fits, and the buffer left over is a checkpoint.
void try_drop(Timeline& timeline, RunId at, Rebuild rebuild, Bytes target) {
  const RunId last = rebuild.absorbed.empty()
                         ? rebuild.before
                         : timeline.next(std::ranges::max(rebuild.absorbed, [&](RunId a, RunId b) {
                             return timeline.precedes(a, b);
                           }));
  const std::size_t mark = timeline.mark();
  const Bytes level_before = timeline.level(at);
  const Bytes highest_before = timeline.highest(timeline.next(at), last);
  apply(timeline, std::move(rebuild));
  const Bytes level = timeline.level(at);
  const Bytes highest =
      timeline.highest(timeline.next(at), timeline.contains(last) ? last : timeline.model().end);
  const Bytes allowed =
      std::max({level, target, highest_before + std::max<Bytes>(level - level_before, 0)});
  if (highest > allowed || !timeline.meets_demands()) timeline.undo(mark);
}

}  // namespace

PricedCuts::PricedCuts(Timeline& timeline)
    : model_(timeline.model()),
      effort_(timeline.effort()),
      highest_price_(
          kMaxExchangeRate * static_cast<double>(timeline.ticks()) /
          static_cast<double>(std::max<Bytes>(timeline.peak() - timeline.model().fixed, 1))),
      task_vertex_(model_.tasks.size(), kAbsent) {
  const RunId at = timeline.peak_run();
  for (RunId run = at; timeline.previous(run) != kAbsent; run = timeline.previous(run)) ++position_;

  for (TaskId t = 0; t <= model_.end; ++t) {
    if (model_.tasks[t].repeatable && timeline.precedes(t, at)) {
      task_vertex_[t] = network_.add_vertex(model_.ticks[t]);
    }
  }
  const int sink = network_.add_vertex(FlowNetwork::kUnlimited);
  std::vector<int> entry(model_.buffers.size(), kAbsent);
  for (BufferId b = 0; b < std::ssize(model_.buffers); ++b) {
    const TaskId writer = model_.writer[b];
    if (writer == kAbsent ? !model_.buffers[b].snapshot : !timeline.precedes(writer, at)) continue;
    const Timeline::Use later = timeline.around(b, at).later;
    const bool there_anyway =
        later.run == at || timeline.stays(b, at) || (later.reads && !model_.rebuildable[b]);
    if (there_anyway) continue;
    entry[b] = network_.add_vertex(0);
    const int exit = model_.rebuildable[b] ? task_vertex_[writer] : sink;
    crossings_.push_back({b, entry[b], network_.add_edge(entry[b], exit, 0)});
    if (!later.reads) continue;
    sources_.push_back(entry[b]);
    live_bytes_ += model_.bytes(b);
  }
  for (TaskId t = 0; t <= model_.end; ++t) {
    if (task_vertex_[t] == kAbsent) continue;
    for (const BufferId b : model_.tasks[t].reads) {
      if (entry[b] != kAbsent)
        network_.add_edge(task_vertex_[t], entry[b], FlowNetwork::kUnlimited);
    }
  }
}

const PricedCuts::Cut& PricedCuts::cut(int grade) {
  if (const auto known = cuts_.find(grade); known != cuts_.end()) return known->second;
  const double price =
      highest_price_ * std::exp2(static_cast<double>(grade - kTopGrade) / kGradesPerDoubling);
  for (const Crossing& crossing : crossings_) {
    const Buffer& buffer = model_.buffers[crossing.buffer];
    const double cost = buffer.recomputed ? kNeverCut : price * static_cast<double>(buffer.bytes);
    network_.set_capacity(crossing.edge, std::llround(std::min(cost, kNeverCut)));
  }
  const std::vector<bool> reached = network_.cut(sources_, effort_);
  Cut found{std::vector<bool>(model_.tasks.size()), std::vector<bool>(model_.buffers.size()),
            live_bytes_};
  for (TaskId t = 0; t <= model_.end; ++t) {
    found.redo[t] = task_vertex_[t] != kAbsent && reached[task_vertex_[t]];
  }
  for (const auto& [b, entry, edge] : crossings_) {
    found.held[b] = reached[entry] && !(model_.rebuildable[b] && found.redo[model_.writer[b]]);
    if (found.held[b]) found.saved -= model_.bytes(b);
  }
  return cuts_.emplace(grade, std::move(found)).first->second;
}

void PricedCuts::seed(Timeline& timeline, Bytes target) {
  RunId at = model_.turn;
  while (timeline.previous(at) != kAbsent) at = timeline.previous(at);
  for (int i = 0; i < position_; ++i) at = timeline.next(at);
  // Only a first run is sure to stay through the edits.
  while (timeline.is_repeat(at)) at = timeline.next(at);

  const Bytes excess = timeline.level(at) - target;
  int enough = *std::ranges::partition_point(std::views::iota(0, kTopGrade),
                                             [&](int grade) { return cut(grade).saved < excess; });
  steps_left_ = kStepsPerTask * std::ssize(model_.tasks);
  if (enough > 0 && !follow(timeline, at, cut(enough - 1), target, true)) return;
  // Beyond a few more grades, what is lacking is room for the rebuilds rather than a higher price.
  for (int step = 1; step <= kMaxGradeStep && enough <= kTopGrade; enough += step++) {
    if (timeline.level(at) <= target || !follow(timeline, at, cut(enough), target, false)) return;
  }
}

// Identical layers all change at one price, so a cut may free far more than is needed. Then the
// earliest layers follow it, since they are held the longest.
bool PricedCuts::follow(Timeline& timeline, RunId at, const Cut& cut, Bytes target, bool wholly) {
  Rebuilder rebuilder(timeline);
  const std::function<bool(TaskId)> redo = [&](TaskId t) { return cut.redo[t]; };
  std::vector<BufferId> batch;
  for (TaskId t = 0; t <= model_.end && timeline.level(at) > target;) {
    batch.clear();
    for (Bytes wanted = timeline.level(at) - target; t <= model_.end && (wholly || wanted > 0);
         ++t) {
      for (const BufferId b : model_.tasks[t].writes) {
        if (cut.held[b] && !timeline.crosses(b, at)) wanted += model_.bytes(b);
        if (!cut.redo[t] || !model_.rebuildable[b] || !timeline.crosses(b, at)) continue;
        wanted -= model_.bytes(b);
        batch.push_back(b);
      }
    }
    for (const BufferId b : batch | std::views::reverse) {
      if (!timeline.crosses(b, at) || timeline.stays(b, at)) continue;
      const std::int64_t spent = effort_.spent();
      try_drop(timeline, at, rebuilder.through(b, at, redo), target);
      steps_left_ -= effort_.spent() - spent;
      if (steps_left_ < 0) return false;
    }
  }
  return true;
}

}  // namespace lowtide::budget
