#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "core/ir/expr.h"

// A step that is not one graph, as one run of it has shown it. What lies between its segments is
// known only by measuring: their inputs, finished gradients, and the weights that FSDP2 gathers.
namespace lowtide {

// What one way of running a segment takes.
struct Footprint {
  Bytes stash = 0;  // From its forward to its backward, in tensors that nothing else can reach.
  // The same, in inputs and outputs. Another segment may hold those in any case.
  Bytes shared = 0;
  // Its two peaks, each above the level at which that pass begins.
  Bytes forward_rise = 0, backward_rise = 0;
  double seconds = 0, forward_seconds = 0;
  bool can_rerun = false;  // Its whole forward pass may be repeated.
  bool operator==(const Footprint&) const = default;
};

struct SegmentOptions {
  std::vector<Footprint> all;  // The first is what runs where memory is no concern.
  std::size_t leanest = 0;     // What runs while the rest of the step is unknown.
  bool is_complete = false;    // Otherwise no way to save memory has been looked for.
  bool is_stretch = false;     // Of Python, and not a graph.
  Footprint unoptimized;       // As eager PyTorch runs it.
  bool operator==(const SegmentOptions&) const = default;
};

// Consecutive segments, such as those of one layer, that can be checkpointed together. They then
// let go of their stashes and of the tensors that pass between them, and run forward once more
// when backward reaches them. Those that cannot run again keep what they hold.
struct Group {
  std::size_t size = 0;       // Zero where no group begins.
  Bytes interior = 0;         // What checkpointing frees beside the stashes.
  bool is_preferred = false;  // The user's plan or level asks for it.
};

// Levels are without the stashes of the segments, and as if no group were checkpointed. So they
// hold whichever options are taken.
struct SegmentRecord {
  std::string name;
  SegmentOptions options;
  Footprint taken;                            // While the rest was measured.
  Bytes forward_base = 0, backward_base = 0;  // The levels at which its passes began.
  Bytes forward_rise = 0, backward_rise = 0;
  Bytes gap = 0;  // The highest level outside any segment, while this was the last to hold a stash.
  Group group;    // That begins with it.
  bool is_checkpointed = false;  // That group was.

  // What the option holds for as long as later segments run.
  [[nodiscard]] Bytes held_by(const Footprint& option) const;
  // The step's peak in and right after this segment, above what earlier ones hold.
  [[nodiscard]] Bytes peak_of(const Footprint& option) const;
};

// How one segment runs.
struct SegmentChoice {
  Footprint option;
  bool checkpoints = false;  // The group that begins with it.
};

struct StepCost {
  Bytes peak = 0;
  Bytes held = 0;  // At the end. It is negative where checkpoints free more than the stashes take.
  double seconds = 0;
};

// Of consecutive segments, after earlier ones that hold `held`. Backward is taken to visit them in
// reverse, as autograd does wherever it can.
StepCost cost_of(std::span<const SegmentRecord> segments, std::span<const SegmentChoice> choices,
                 Bytes held = 0);
// What one member adds to the peak and the time of its group when that runs forward again.
StepCost rerun_cost(std::span<const SegmentRecord> group, std::size_t member,
                    const Footprint& option);

struct StepTrace {
  std::vector<SegmentRecord> segments;
  Bytes gap = 0;  // As in SegmentRecord, while none holds a stash.
  // The same for the caller, between the two passes. It never refuses a budget, so it joins the
  // last segment's gap only once the step has been judged.
  Bytes caller = 0;
  Bytes jitter = 0;  // As in CallShape.

  [[nodiscard]] std::vector<SegmentChoice> taken() const;
  [[nodiscard]] Bytes peak_with(std::span<const SegmentChoice> choices) const;
  [[nodiscard]] Bytes measured_peak() const { return peak_with(taken()); }
  [[nodiscard]] Bytes leanest_peak() const;
  [[nodiscard]] Bytes unoptimized_peak() const;
  // A cause for a BudgetError: where the measured peak lies, and what it consists of.
  [[nodiscard]] std::string describe_peak() const;
};

}  // namespace lowtide
