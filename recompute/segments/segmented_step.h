#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "recompute/budget/budget_error.h"
#include "recompute/segments/segment_choice.h"
#include "recompute/step/memory_budget.h"

namespace lowtide {

// Reads a device's allocated memory, relative to when the step began.
class StepMeter {
 public:
  struct Reading {
    Bytes level = 0;
    Bytes peak = 0;  // Since the reading before.
  };

  virtual ~StepMeter() = default;
  virtual Reading take() = 0;
};

// One call of a model that runs as segments. It chooses each segment's option as Python reaches
// it, by the trace of an earlier call, and measures a trace of its own. Any thread may call it.
class SegmentedStep {
 public:
  // Gives a segment's options. See SegmentMenu::offer() for the two arguments.
  using OptionSource = std::function<SegmentOptions(bool is_complete, Bytes room)>;

  struct Setup {
    Limit limit;
    Bytes jitter = 0;
    // Of a call at least as large. Without one, every segment takes its leanest option.
    std::optional<StepTrace> expected;
    bool is_same_size = false;  // As that call.
    // Until a step with nothing expected has taken this much, its segments keep their activations.
    Bytes first_allowance = 0;
  };

  struct Decision {
    std::size_t segment = 0, option = 0;
  };

  // `make_meter` is not called for a step that is known to be far below its limit.
  SegmentedStep(Setup setup, const std::function<std::unique_ptr<StepMeter>()>& make_meter);

  // The expected step fits as it is, so Python's ops need not be recorded.
  [[nodiscard]] bool keeps_everything() const;
  [[nodiscard]] const Limit& limit() const { return setup_.limit; }
  // What the limit leaves over the predicted peak. Zero if that is unknown.
  [[nodiscard]] Bytes spare() const;

  // "place" for the first segment there, then "place #2" and so on.
  [[nodiscard]] std::string name_for(const std::string& place) const;
  Decision begin_forward(const std::string& place, const OptionSource& source);
  void end_forward();
  // The latest segment has not run after all.
  void cancel_forward();
  // The segments from now on are a group. If this is false, it will not be checkpointed.
  bool begin_group(bool is_preferred);
  // Gives its first segment if it is to be checkpointed. The caller then lets its tensors go, and
  // calls end_checkpoint(). `can_checkpoint` says that some tensor passes between its graphs.
  std::optional<std::size_t> end_group(bool can_checkpoint);
  void end_checkpoint();
  // The checkpointed group that begins with that segment is about to run forward again.
  void begin_rerun(std::size_t first);
  // The caller runs between these two. The first gives what the step holds then.
  Bytes pause();
  void resume();
  void begin_backward(std::size_t segment);
  void end_backward(std::size_t segment);
  // Stops measuring. Gives the trace, unless nothing was measured or it has been stopped before.
  std::optional<StepTrace> finish();

  // As far as it has come.
  [[nodiscard]] StepTrace trace() const;
  [[nodiscard]] bool is_expected() const { return setup_.expected.has_value(); }
  [[nodiscard]] bool ran_leanest() const;
  [[nodiscard]] Bytes predicted_peak() const;
  [[nodiscard]] double seconds() const;

 private:
  // What the memory level is charged to.
  enum class Window : std::uint8_t { kGap, kForward, kBackward, kUncounted, kCaller, kRerun };

  Bytes close_window(Window next);
  [[nodiscard]] Bytes held_before(std::size_t segment) const;
  std::optional<std::size_t> follow_plan(const std::string& name, const SegmentOptions& options,
                                         Bytes level);
  void plan_from(std::size_t position, Bytes held);
  [[nodiscard]] Bytes planned_held(std::size_t position) const;

  mutable std::recursive_mutex mutex_;
  Setup setup_;
  Goal goal_;  // A little below the limit, for what varies with the data.
  std::unique_ptr<StepMeter> meter_;
  bool has_measured_ = false;
  StepTrace unmeasured_;  // If not, what was expected stands for this step.

  SegmentChoices planned_;                    // By expected segment.
  std::pair<std::size_t, Bytes> plan_start_;  // Where it was last planned from, and what was held.
  std::size_t position_ = 0;                  // Of the next one.
  // Where the plan may still change: at the open group's first segment, else at the next.
  std::optional<std::size_t> group_position_;
  Bytes held_at_group_ = 0;
  Bytes surplus_ = 0;  // What the options so far share beyond the expected levels.
  Bytes planned_peak_ = 0, peak_so_far_ = 0;
  bool keeps_everything_ = false;

  StepTrace trace_;
  std::vector<std::string> places_;  // By segment.
  std::vector<bool> is_leanest_;     // By segment.
  std::vector<bool> is_dropped_;     // By segment: the group that begins there is checkpointed now.
  struct OpenGroup {
    std::size_t first = 0;
    bool may_checkpoint = false, is_preferred = false;
  };
  std::optional<OpenGroup> group_;
  std::size_t checkpointing_ = 0;  // The first segment of the latest group that was.
  bool has_skipped_checkpoint_ = false;
  std::map<std::string, Bytes> interiors_;  // Of the expected step, by the first segments' names.
  Window window_ = Window::kGap;
  std::size_t depth_ = 0;  // So many of the first segments hold their stashes.
  Bytes window_level_ = 0;
};

}  // namespace lowtide
