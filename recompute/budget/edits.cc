#include "recompute/budget/edits.h"

#include <algorithm>
#include <limits>

namespace lowtide::budget {
namespace {

// The penalty of an input that a demand forbids to hold.
constexpr Bytes kForbidden = std::numeric_limits<Bytes>::max();

// The first run that reads one of the results of `run`, if any.
RunId first_reader(const Timeline& timeline, RunId run) {
  RunId first = kAbsent;
  for (const BufferId b : timeline.model().tasks[timeline.task(run)].writes) {
    const Timeline::Use use = timeline.around(b, timeline.next(run)).later;
    if (use.reads && (first == kAbsent || timeline.precedes(use.run, first))) first = use.run;
  }
  return first;
}

// Adds the repeats that made the copies of `buffers` which are current at `run`.
void add_sources(const Timeline& timeline, const std::vector<BufferId>& buffers, RunId run,
                 std::vector<RunId>& pending) {
  for (const BufferId b : buffers) {
    const RunId source = timeline.source(b, run);
    if (timeline.is_repeat(source)) pending.push_back(source);
  }
}

// Visits `pending` latest first, and erases or postpones the repeats that have lost a reader.
bool tidy(Timeline& timeline, std::vector<RunId> pending, Removal how) {
  const auto earlier = [&](RunId a, RunId b) { return timeline.precedes(a, b); };
  std::ranges::make_heap(pending, earlier);
  while (!pending.empty()) {
    const RunId run = pending.front();
    while (!pending.empty() && pending.front() == run) {
      std::ranges::pop_heap(pending, earlier);
      pending.pop_back();
    }
    const RunId reader = first_reader(timeline, run);
    if (reader != kAbsent && (!how.postpone || reader == timeline.next(run))) continue;
    if (how.max_edits-- == 0) return false;
    const std::ptrdiff_t known = std::ssize(pending);
    add_sources(timeline, timeline.model().tasks[timeline.task(run)].reads, run, pending);
    for (std::ptrdiff_t i = known; i < std::ssize(pending); ++i) {
      std::push_heap(pending.begin(), pending.begin() + i + 1, earlier);
    }
    if (reader == kAbsent) {
      timeline.erase(run);
    } else {
      timeline.move(run, reader);
    }
  }
  return true;
}

}  // namespace

Rebuilder::Rebuilder(Timeline& timeline)
    : timeline_(timeline),
      model_(timeline.model()),
      task_visits_(model_.tasks.size()),
      buffer_visits_(model_.buffers.size()),
      penalties_(model_.buffers.size()) {}

bool Rebuilder::is_missing(BufferId buffer, RunId before) {
  if (buffer_visits_[buffer] == visit_) return false;
  buffer_visits_[buffer] = visit_;
  penalties_[buffer] = 0;
  if (must_rebuild(buffer, before)) return true;
  return !timeline_.around(buffer, before).later.reads && !timeline_.stays(buffer, before);
}

bool Rebuilder::must_rebuild(BufferId buffer, RunId before) const {
  return model_.buffers[buffer].recomputed && timeline_.precedes(timeline_.turn(), before) &&
         timeline_.precedes(timeline_.source(buffer, before), timeline_.turn());
}

RunId Rebuilder::later_repeat(BufferId buffer, RunId before) const {
  const Timeline::Use later = timeline_.around(buffer, before).later;
  return later.reads || later.run == before ? kAbsent : later.run;
}

// Starts from the buffer's writer alone, and keeps adding the writer of the input that is dearest
// to hold. The best of these steps is the answer.
std::optional<Rebuild> Rebuilder::cheapest(BufferId buffer, RunId at, RunId before, Bytes target,
                                           double max_price) {
  ++visit_;
  draft_.tasks.clear();
  draft_.absorbed.clear();
  inputs_.assign(1, {0, buffer});
  const Bytes level = timeline_.level(at);
  const Bytes ceiling = std::max(level - model_.bytes(buffer), target);
  Ticks cost = 0;
  Bytes freed = 0;
  Bytes penalty = 0;
  Bytes unavoidable = 0;
  struct {
    std::size_t tasks = 0, absorbed = 0;
    Ticks cost = 0;
    Bytes gain = 0;
  } best;

  while (!inputs_.empty()) {
    std::ranges::pop_heap(inputs_);
    const BufferId made = inputs_.back().second;
    inputs_.pop_back();
    const TaskId t = model_.writer[made];
    if (task_visits_[t] != visit_) {
      task_visits_[t] = visit_;
      timeline_.effort().spend(1);
      draft_.tasks.push_back(t);
      const RunId twin = later_repeat(made, before);
      if (twin != kAbsent &&
          timeline_.highest(before, timeline_.previous(twin)) + model_.bytes(made) <= ceiling) {
        draft_.absorbed.push_back(twin);
      } else {
        cost += model_.ticks[t];
      }
      for (const BufferId b : model_.tasks[t].writes) {
        if (buffer_visits_[b] == visit_) penalty -= penalties_[b];
        buffer_visits_[b] = visit_;
        penalties_[b] = 0;
        const auto [earlier, later] = timeline_.around(b, before);
        if (!later.reads || !timeline_.precedes(earlier.run, at) || timeline_.stays(b, at))
          continue;
        freed += model_.bytes(b);
        // A repeat whose result nothing has read yet only moves.
        if (b == buffer && !earlier.reads && timeline_.is_repeat(earlier.run) &&
            model_.tasks[t].writes.size() == 1) {
          cost -= model_.ticks[t];
        }
      }
      for (const BufferId b : model_.tasks[t].reads) {
        if (!is_missing(b, before)) continue;
        Bytes bytes = model_.bytes(b);
        const RunId last = timeline_.around(b, before).earlier.run;
        if (must_rebuild(b, before)) {
          inputs_.emplace_back(kForbidden, b);
          std::ranges::push_heap(inputs_);
          continue;
        }
        if (last != kAbsent && !timeline_.precedes(last, at)) {
          const Bytes raised = timeline_.highest(timeline_.next(last), before) + bytes;
          bytes = std::clamp<Bytes>(raised - model_.bytes(buffer) - ceiling, 0, bytes);
        }
        penalties_[b] = bytes;
        penalty += bytes;
        if (!model_.rebuildable[b]) {
          unavoidable += bytes;
        } else if (bytes > 0) {
          inputs_.emplace_back(bytes, b);
          std::ranges::push_heap(inputs_);
        }
      }
    }
    if (!inputs_.empty() && inputs_.front().first == kForbidden) continue;
    const Bytes gain = freed - penalty;
    if (gain > 0 && static_cast<double>(cost) < max_price * static_cast<double>(gain)) {
      best = {draft_.tasks.size(), draft_.absorbed.size(), cost, gain};
      max_price = static_cast<double>(cost) / static_cast<double>(gain);
    }
    if (static_cast<double>(cost) >= max_price * static_cast<double>(freed - unavoidable)) break;
  }
  if (best.tasks == 0) return std::nullopt;
  draft_.tasks.resize(best.tasks);
  draft_.absorbed.resize(best.absorbed);
  return Rebuild{before, draft_.tasks, draft_.absorbed, best.cost, best.gain};
}

Rebuild Rebuilder::through(BufferId buffer, RunId at, const std::function<bool(TaskId)>& redo) {
  ++visit_;
  Rebuild rebuild{.before = timeline_.around(buffer, timeline_.next(at)).later.run};
  const auto add = [&](BufferId made) {
    const TaskId t = model_.writer[made];
    if (task_visits_[t] == visit_) return;
    task_visits_[t] = visit_;
    rebuild.tasks.push_back(t);
    const RunId twin = later_repeat(made, rebuild.before);
    if (twin != kAbsent) rebuild.absorbed.push_back(twin);
  };
  add(buffer);
  for (std::size_t i = 0; i < rebuild.tasks.size(); ++i) {
    for (const BufferId b : model_.tasks[rebuild.tasks[i]].reads) {
      if (!model_.rebuildable[b] || !is_missing(b, rebuild.before)) continue;
      const RunId last = timeline_.around(b, rebuild.before).earlier.run;
      if ((timeline_.precedes(last, at) && redo(model_.writer[b])) ||
          must_rebuild(b, rebuild.before)) {
        add(b);
      }
    }
  }
  return rebuild;
}

void apply(Timeline& timeline, Rebuild rebuild) {
  const std::vector<Task>& tasks = timeline.model().tasks;
  std::ranges::sort(rebuild.tasks);
  std::vector<RunId> pending;
  for (const TaskId t : rebuild.tasks)
    add_sources(timeline, tasks[t].writes, rebuild.before, pending);
  for (const TaskId t : rebuild.tasks) timeline.insert(t, rebuild.before);
  for (const RunId twin : rebuild.absorbed) {
    add_sources(timeline, tasks[timeline.task(twin)].reads, twin, pending);
    timeline.erase(twin);
  }
  std::erase_if(pending, [&](RunId run) { return !timeline.contains(run); });
  tidy(timeline, std::move(pending), {});
}

bool remove_repeat(Timeline& timeline, RunId repeat, Removal how) {
  std::vector<RunId> pending;
  add_sources(timeline, timeline.model().tasks[timeline.task(repeat)].reads, repeat, pending);
  timeline.erase(repeat);
  return tidy(timeline, std::move(pending), how);
}

}  // namespace lowtide::budget
