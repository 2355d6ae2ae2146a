#include "recompute/segments/segmented_step.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace lowtide {
namespace {

// This fraction of a limit is left for what varies with the data, and covers that much drift.
constexpr Bytes kMargin = 100;

}  // namespace

SegmentedStep::SegmentedStep(Setup setup,
                             const std::function<std::unique_ptr<StepMeter>()>& make_meter)
    : setup_(std::move(setup)),
      goal_(setup_.limit.goal.less(setup_.limit.goal.allowance() / kMargin)) {
  keeps_everything_ = goal_.is_unlimited();
  trace_.jitter = setup_.jitter;
  if (setup_.expected) {
    planned_.options.resize(setup_.expected->segments.size());
    planned_.checkpoints.resize(planned_.options.size());
    peak_so_far_ = setup_.expected->gap;
    for (const SegmentRecord& record : setup_.expected->segments) {
      if (record.group.size > 0 && setup_.is_same_size)
        interiors_[record.name] = record.group.interior;
    }
    plan_from(0, 0);
    keeps_everything_ = planned_.is_preferred;
  }
  const bool is_far_below_goal =
      keeps_everything_ && setup_.expected && planned_peak_ < goal_.allowance() / 2;
  if (!is_far_below_goal) meter_ = make_meter();
  has_measured_ = !is_far_below_goal;
  if (is_far_below_goal) unmeasured_ = setup_.expected.value();
}

void SegmentedStep::plan_from(std::size_t position, Bytes held) {
  const std::span rest = std::span(setup_.expected.value().segments).subspan(position);
  const SegmentChoices choices =
      choose_options(rest, goal_, held, goal_.is_smallest() ? peak_so_far_ : 0);
  planned_peak_ = std::max(choices.peak, peak_so_far_);
  planned_.is_preferred = choices.is_preferred;
  for (std::size_t i = 0; i < rest.size(); ++i) {
    planned_.options[position + i] = choices.options[i];
    planned_.checkpoints[position + i] = choices.checkpoints[i];
  }
  plan_start_ = {position, held};
}

// What the plan has the earlier segments hold there, which is outside any group.
Bytes SegmentedStep::planned_held(std::size_t position) const {
  const std::span all(setup_.expected.value().segments);
  const std::vector<SegmentChoice> choices = planned_.of(all);
  const auto [start, held] = plan_start_;
  std::size_t end = start;
  while (end < position) end += choices[end].checkpoints ? all[end].group.size : 1;
  if (end > position) return std::numeric_limits<Bytes>::min();  // The step has left that group.
  return cost_of(all.subspan(start, position - start), std::span(choices).subspan(start), held)
      .held;
}

bool SegmentedStep::keeps_everything() const {
  return keeps_everything_;
}

Bytes SegmentedStep::spare() const {
  const std::scoped_lock lock(mutex_);
  return setup_.expected && goal_.is_fit() ? std::max<Bytes>(goal_.allowance() - planned_peak_, 0)
                                           : 0;
}

Bytes SegmentedStep::held_before(std::size_t segment) const {
  Bytes held = 0;
  for (std::size_t i = 0, dropped_until = 0; i < segment; ++i) {
    const SegmentRecord& record = trace_.segments[i];
    if (is_dropped_[i]) {
      dropped_until = i + record.group.size;
      held -= record.group.interior;
    }
    if (i >= dropped_until || !record.taken.can_rerun) held += record.taken.stash;
  }
  return held;
}

// Gives the level.
Bytes SegmentedStep::close_window(Window next) {
  const Window window = std::exchange(window_, next);
  if (!meter_) return 0;
  const auto [level, peak] = meter_->take();
  const auto raise = [](Bytes& known, Bytes seen) { known = std::max(known, seen); };
  Bytes& gap = depth_ == 0 ? trace_.gap : trace_.segments[depth_ - 1].gap;
  if (window == Window::kGap) raise(gap, peak - held_before(depth_));
  if (window == Window::kUncounted || window == Window::kCaller)
    raise(gap, level - held_before(depth_));
  if (window == Window::kCaller) raise(trace_.caller, peak - held_before(depth_));
  if (window == Window::kForward) raise(trace_.segments[depth_].forward_rise, peak - window_level_);
  if (window == Window::kBackward)
    raise(trace_.segments[depth_].backward_rise, peak - window_level_);
  return window_level_ = level;
}

std::string SegmentedStep::name_for(const std::string& place) const {
  const std::scoped_lock lock(mutex_);
  const auto earlier = std::ranges::count(places_, place);
  return earlier == 0 ? place : concat(place, " #", earlier + 1);
}

// Nothing for a segment that the expected step does not have.
std::optional<std::size_t> SegmentedStep::follow_plan(const std::string& name,
                                                      const SegmentOptions& options, Bytes level) {
  if (!setup_.expected) return {};
  std::vector<SegmentRecord>& expected = setup_.expected->segments;
  const auto found =
      std::find_if(expected.begin() + static_cast<std::ptrdiff_t>(position_), expected.end(),
                   [&](const SegmentRecord& record) { return record.name == name; });
  if (found == expected.end()) return {};
  const std::size_t at = found - expected.begin();
  Bytes held = held_before(trace_.segments.size());
  // Whatever has made the level higher than expected is taken to stay.
  if (meter_) surplus_ = std::max(surplus_, level - held - found->forward_base);
  held += surplus_;
  bool must_plan = found->options != options || at != position_;
  // Layers that were equal in the expected step will be so again.
  const SegmentOptions before = found->options;
  for (auto later = found; before != options && later != expected.end(); ++later) {
    if (later->options == before) later->options = options;
  }
  const bool opens_group = group_ && group_->first == trace_.segments.size();
  if (opens_group) group_position_ = at;
  if (found->group.size > 0 && !(opens_group && group_->may_checkpoint)) {
    must_plan = must_plan || planned_.checkpoints[at];
    found->group = {};
  }
  if (opens_group || !group_position_) {
    const Bytes tolerance =
        goal_.is_fit() ? goal_.allowance() / kMargin / 2 : planned_peak_ / kMargin;
    must_plan = must_plan || held - tolerance > planned_held(at);
    held_at_group_ = held;
  }
  if (must_plan) plan_from(group_position_.value_or(at), held_at_group_);

  position_ = at + 1;
  const std::size_t chosen = planned_.options[at];
  const Footprint option = options.all[chosen];
  peak_so_far_ = std::max(peak_so_far_, held + found->peak_of(option));
  surplus_ += found->held_by(option) - option.stash;
  // A later plan for its group must leave it as it has run.
  found->options.all.assign(options.all.size(), option);
  return chosen;
}

bool SegmentedStep::begin_group(bool is_preferred) {
  const std::scoped_lock lock(mutex_);
  bool may_checkpoint = !keeps_everything_ && window_level_ >= setup_.first_allowance;
  if (setup_.expected && position_ < planned_.checkpoints.size())
    may_checkpoint = planned_.checkpoints[position_];
  group_ = {trace_.segments.size(), may_checkpoint || is_preferred, is_preferred};
  return group_->may_checkpoint;
}

std::optional<std::size_t> SegmentedStep::end_group(bool can_checkpoint) {
  const std::scoped_lock lock(mutex_);
  const auto [first, may_checkpoint, is_preferred] = std::exchange(group_, {}).value();
  const std::optional<std::size_t> position = std::exchange(group_position_, {});
  const std::size_t size = trace_.segments.size() - first;
  const bool is_planned = position && planned_.checkpoints[*position];
  if (size < 2 || (may_checkpoint && !can_checkpoint)) return {};
  Group& group = trace_.segments[first].group;
  if (!may_checkpoint || (position && !is_planned && !is_preferred)) {
    has_skipped_checkpoint_ = true;
    // Only checkpointing shows what it frees, so an earlier step's figure is carried on.
    if (const auto known = interiors_.find(trace_.segments[first].name);
        known != interiors_.end()) {
      group = {size, known->second};
    }
    return {};
  }
  group = {.size = size, .is_preferred = is_preferred};
  close_window(Window::kUncounted);
  checkpointing_ = first;
  return first;
}

void SegmentedStep::end_checkpoint() {
  const std::scoped_lock lock(mutex_);
  SegmentRecord& first = trace_.segments[checkpointing_];
  const Bytes before = window_level_ - held_before(depth_);
  first.is_checkpointed = is_dropped_[checkpointing_] = true;
  if (meter_) window_level_ = meter_->take().level;
  first.group.interior = meter_ ? before - (window_level_ - held_before(depth_)) : 0;
  window_ = Window::kGap;
}

void SegmentedStep::begin_rerun(std::size_t first) {
  const std::scoped_lock lock(mutex_);
  // The plan has the peak of the second forward pass from the footprints.
  close_window(Window::kRerun);
  is_dropped_[first] = false;
}

SegmentedStep::Decision SegmentedStep::begin_forward(const std::string& place,
                                                     const OptionSource& source) {
  std::unique_lock lock(mutex_);
  const Bytes before = close_window(Window::kUncounted);
  const Bytes room =
      goal_.is_unlimited() ? kUnlimitedBytes : std::max<Bytes>(goal_.allowance() - before, 0);
  const bool may_keep = keeps_everything_ || (!setup_.expected && before < setup_.first_allowance);
  lock.unlock();  // Planning looks for Ctrl-C, and so takes the host's lock.
  SegmentOptions options = source(!may_keep, room);
  const Footprint& first = options.all.front();
  const Bytes own = std::max(first.forward_rise, first.stash + first.backward_rise);
  const bool keeps = may_keep && (keeps_everything_ || before + own <= setup_.first_allowance);
  if (!keeps && !options.is_complete) options = source(true, room);
  lock.lock();

  // Measuring an op takes no more than running it, so its peak is left out.
  const Bytes level = close_window(Window::kGap);
  std::string name = name_for(place);
  const std::size_t option =
      follow_plan(name, options, level).value_or(keeps ? 0 : options.leanest);
  depth_ = trace_.segments.size();
  places_.push_back(place);
  is_dropped_.push_back(false);
  is_leanest_.push_back(options.is_complete && option == options.leanest);
  const Footprint taken = options.all[option];
  const Bytes base = level - held_before(depth_);
  // Until its backward has run, that is taken to begin where its forward did.
  trace_.segments.push_back({std::move(name), std::move(options), taken, base, base});
  window_ = Window::kForward;
  return {depth_, option};
}

void SegmentedStep::end_forward() {
  const std::scoped_lock lock(mutex_);
  close_window(Window::kGap);
  depth_ = trace_.segments.size();
}

void SegmentedStep::cancel_forward() {
  const std::scoped_lock lock(mutex_);
  close_window(Window::kGap);
  if (setup_.expected && position_ > 0 &&
      setup_.expected->segments[position_ - 1].name == trace_.segments.back().name)
    --position_;
  trace_.segments.pop_back();
  places_.pop_back();
  is_dropped_.pop_back();
  is_leanest_.pop_back();
  depth_ = trace_.segments.size();
}

Bytes SegmentedStep::pause() {
  const std::scoped_lock lock(mutex_);
  const Bytes level = close_window(Window::kCaller);
  return meter_ ? level : held_before(trace_.segments.size());
}

void SegmentedStep::resume() {
  const std::scoped_lock lock(mutex_);
  if (window_ == Window::kCaller) close_window(Window::kGap);
}

void SegmentedStep::begin_backward(std::size_t segment) {
  const std::scoped_lock lock(mutex_);
  if (!meter_ || segment >= trace_.segments.size()) return;
  const Bytes level = close_window(Window::kBackward);
  depth_ = segment;
  trace_.segments[segment].backward_base = level - held_before(segment + 1);
}

void SegmentedStep::end_backward(std::size_t segment) {
  const std::scoped_lock lock(mutex_);
  if (window_ == Window::kBackward && depth_ == segment) close_window(Window::kGap);
}

std::optional<StepTrace> SegmentedStep::finish() {
  const std::scoped_lock lock(mutex_);
  if (!meter_) return {};
  if (window_ != Window::kCaller) close_window(Window::kUncounted);
  meter_.reset();
  return trace_;
}

StepTrace SegmentedStep::trace() const {
  const std::scoped_lock lock(mutex_);
  return has_measured_ ? trace_ : unmeasured_;
}

bool SegmentedStep::ran_leanest() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count(is_leanest_, false) == 0 && !has_skipped_checkpoint_;
}

double SegmentedStep::seconds() const {
  const std::scoped_lock lock(mutex_);
  return cost_of(trace_.segments, trace_.taken()).seconds;
}

Bytes SegmentedStep::predicted_peak() const {
  const std::scoped_lock lock(mutex_);
  return setup_.is_same_size || !has_measured_ ? planned_peak_ : trace_.measured_peak();
}

}  // namespace lowtide
