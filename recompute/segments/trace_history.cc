#include "recompute/segments/trace_history.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "core/strings.h"

namespace lowtide {
namespace {

// The minimum that an error names is this fraction above the measured peak, which varies a little.
constexpr Bytes kMinimumMargin = 50;
// The curve predicts the leanest step from one that ran other options, so it adds this fraction
// too.
constexpr Bytes kFloorMargin = 33;
// Under "auto", a step with nothing to go by keeps its activations up to this fraction of the
// limit.
constexpr Bytes kFirstShare = 4;
// A trace is most exact for the options that it was measured with, so it is replaced a few times.
// After that only a step that took more replaces it, and steps that differ leave the largest.
constexpr int kMaxRevisions = 2;

bool is_complete(const StepTrace& trace) {
  return std::ranges::all_of(trace.segments,
                             [](const SegmentRecord& s) { return s.options.is_complete; });
}

bool has_same_outline(const StepTrace& a, const StepTrace& b) {
  const auto outline = [](const SegmentRecord& s) { return std::pair(s.name, s.group.size); };
  return std::ranges::equal(a.segments, b.segments, {}, outline, outline);
}

// Python's stretches are recorded only where memory is short, so they say nothing of its path.
std::ptrdiff_t graphs_in(const StepTrace& trace) {
  return std::ranges::count_if(trace.segments, [](const auto& s) { return !s.options.is_stretch; });
}

// What `known` predicts for the choices that `measured` took. They have the same outline.
Bytes predicted_for(const StepTrace& known, const StepTrace& measured) {
  return known.peak_with(measured.taken());
}

}  // namespace

bool CallShape::covers(const CallShape& other) const {
  return (other.accumulating || !accumulating) &&
         std::ranges::equal(sizes, other.sizes, std::greater_equal<>());
}

std::vector<std::pair<Bytes, double>> budget_curve(const StepTrace& trace, int points,
                                                   Bytes floor) {
  floor = std::max(floor, trace.leanest_peak());
  floor += floor / kFloorMargin;
  std::vector<std::pair<Bytes, double>> curve;
  for (const SegmentChoices& choices : segment_curve(trace, points)) {
    const Bytes peak = std::max(choices.peak, floor);
    const Bytes budget = peak + (peak / kMinimumMargin) + trace.jitter;
    if (!curve.empty() && curve.back().first == budget) curve.pop_back();
    curve.emplace_back(budget, choices.seconds);
  }
  return curve;
}

BudgetError refusal_of(const StepTrace& trace, Bytes budget) {
  const Bytes peak = trace.measured_peak();
  return {budget, peak + (peak / kMinimumMargin) + trace.jitter, trace.describe_peak()};
}

// A trace that lacks segments of a larger call's may have skipped layers at random, and a plan from
// it would leave no room for them. It counts only once its shape has always run the same segments.
std::list<TraceHistory::Entry>::iterator TraceHistory::nearest_to(const CallShape& shape) {
  const auto distance = [&](const Entry& e) {
    const bool is_settled = e.shape == shape && e.revisions >= kMaxRevisions && !segments_vary_;
    return std::tuple(!is_settled, -graphs_in(e.trace), e.shape != shape,
                      e.trace.unoptimized_peak());
  };
  auto nearest = entries_.end();
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (!entry->shape.covers(shape)) continue;
    if (nearest == entries_.end() || distance(*entry) < distance(*nearest)) nearest = entry;
  }
  return nearest;
}

SegmentedStep::Setup TraceHistory::setup_for(const CallShape& shape) {
  const std::scoped_lock lock(mutex_);
  SegmentedStep::Setup setup{.limit = budget_->limit()};
  setup.limit.goal =
      budget_->open_calls().share_of(setup.limit.goal, shape.module).less(shape.jitter);
  setup.jitter = shape.jitter;
  const Goal goal = setup.limit.goal;
  if (budget_->kind() == MemoryBudget::Kind::kAuto)
    setup.first_allowance = goal.allowance() / kFirstShare;
  if (budget_->kind() == MemoryBudget::Kind::kShare && entries_.empty())
    setup.limit = {Goal::smallest()};

  const auto nearest = nearest_to(shape);
  if (nearest == entries_.end()) return setup;
  entries_.splice(entries_.begin(), entries_, nearest);
  const StepTrace& trace = nearest->trace;
  const Bytes peak = choose_options(trace.segments, goal, 0, trace.gap).peak;
  if (!goal.is_met_by(peak) && !is_complete(trace)) {  // It was measured while there was room.
    entries_.pop_front();
    setup.first_allowance = 0;
    return setup;
  }
  // Whether the budget can be met at all is for a step at its leanest to show.
  if (peak > setup.limit.hard) return setup;
  setup.expected = trace;
  setup.is_same_size = nearest->shape == shape;
  return setup;
}

TraceHistory::Verdict TraceHistory::record(const CallShape& shape, StepTrace trace,
                                           bool ran_leanest) {
  const std::scoped_lock lock(mutex_);
  budget_->note_unoptimized_peak(trace.unoptimized_peak());
  const Bytes hard = budget_->limit().hard;
  Verdict verdict;
  if (trace.measured_peak() > hard && ran_leanest) verdict.refusal = refusal_of(trace, hard);
  Bytes& last_gap = trace.segments.empty() ? trace.gap : trace.segments.back().gap;
  last_gap = std::max(last_gap, trace.caller);
  const Bytes peak = trace.measured_peak();
  if (peak > hard)
    verdict.warning = concat("a step took ", size_text(peak - hard), " more than its budget");

  const auto known = std::ranges::find(entries_, shape, &Entry::shape);
  if (known == entries_.end()) {
    entries_.push_front({shape, std::move(trace)});
  } else if (!has_same_outline(known->trace, trace)) {
    segments_vary_ |= graphs_in(known->trace) != graphs_in(trace);
    // Layers that are skipped at random come back.
    if (peak > hard || trace.unoptimized_peak() >= known->trace.unoptimized_peak())
      known->trace = std::move(trace);
  } else if (known->revisions++ < kMaxRevisions || peak > predicted_for(known->trace, trace)) {
    known->revisions = std::min(known->revisions, kMaxRevisions);
    known->trace = std::move(trace);
  } else {
    known->revisions = kMaxRevisions;
  }
  if (entries_.size() > kMaxTraces) {
    // The largest stays, since without it a call of its size would run at its leanest.
    const auto largest = std::ranges::max_element(
        entries_, {}, [](const Entry& e) { return e.trace.unoptimized_peak(); });
    entries_.splice(entries_.begin(), entries_, largest);
    entries_.pop_back();
  }
  return verdict;
}

}  // namespace lowtide
