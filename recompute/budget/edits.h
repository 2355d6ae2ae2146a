#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "recompute/budget/timeline.h"

// The changes that the search makes to a timeline. Each leaves a valid order, but may break a
// demand or raise the peak: the caller checks, and undoes what it does not want.
namespace lowtide::budget {

// Frees a buffer at one run by building it again for a later reader.
struct Rebuild {
  RunId before = kAbsent;
  std::vector<TaskId> tasks;
  // Later repeats of these tasks, whose readers can share the new runs.
  std::vector<RunId> absorbed;
  Ticks cost = 0;  // Estimated.
  Bytes gain = 0;  // Estimated: what is freed, less what must be held in its place.
};

// Decides how far back a rebuild reaches.
class Rebuilder {
 public:
  explicit Rebuilder(Timeline& timeline);

  // The rebuild of a buffer crossing `at` with the least cost per byte gained there, if that is
  // below `max_price`. It goes in front of `before`. Levels up to `target` count as harmless.
  std::optional<Rebuild> cheapest(BufferId buffer, RunId at, RunId before, Bytes target,
                                  double max_price);

  // The rebuild that reaches back through the tasks that `redo` accepts, and holds all else.
  Rebuild through(BufferId buffer, RunId at, const std::function<bool(TaskId)>& redo);

 private:
  // A repeat in front of `before` cannot read the buffer without lengthening its life or making it
  // again. True only once for each buffer of one rebuild.
  bool is_missing(BufferId buffer, RunId before);
  [[nodiscard]] bool must_rebuild(BufferId buffer, RunId before) const;
  [[nodiscard]] RunId later_repeat(BufferId buffer, RunId before) const;

  Timeline& timeline_;
  const Model& model_;
  int visit_ = 0;
  std::vector<int> task_visits_, buffer_visits_;
  std::vector<Bytes> penalties_;                    // By buffer, where it was visited.
  std::vector<std::pair<Bytes, BufferId>> inputs_;  // A heap, by penalty.
  Rebuild draft_;
};

void apply(Timeline& timeline, Rebuild rebuild);

struct Removal {
  bool postpone = false;  // Repeats that others need too move up to their first remaining reader.
  int max_edits = std::numeric_limits<int>::max();
};

// Removes a repeat, so that its readers get the earlier copy, and then the repeats that only it
// needed. Returns false if it stopped short of that.
bool remove_repeat(Timeline& timeline, RunId repeat, Removal how = {});

}  // namespace lowtide::budget
