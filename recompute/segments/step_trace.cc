#include "recompute/segments/step_trace.h"

#include <algorithm>
#include <iomanip>
#include <utility>

#include "core/error.h"
#include "core/strings.h"

namespace lowtide {

// The measured levels have what `taken` shared, but not what another option would add to that.
Bytes SegmentRecord::held_by(const Footprint& option) const {
  return option.stash + std::max<Bytes>(option.shared - taken.shared, 0);
}

Bytes SegmentRecord::peak_of(const Footprint& option) const {
  // What a pass took beyond its footprint, as in a hook, it would take under any option.
  const auto rise = [&](Bytes Footprint::* pass, Bytes measured) {
    if (option.stash == taken.stash && option.*pass == taken.*pass) return measured;
    return option.*pass + std::max<Bytes>(measured - taken.*pass, 0);
  };
  return std::max(forward_base + rise(&Footprint::forward_rise, forward_rise),
                  held_by(option) + std::max(gap, backward_base + rise(&Footprint::backward_rise,
                                                                       backward_rise)));
}

StepCost rerun_cost(std::span<const SegmentRecord> group, std::size_t member,
                    const Footprint& option) {
  // No member needs the outputs of the last, which may have only its inputs to get back.
  if (!option.can_rerun || (member + 1 == group.size() && option.stash == 0)) return {};
  return {.peak = group.back().backward_base + option.forward_rise,
          .seconds = option.forward_seconds};
}

StepCost cost_of(std::span<const SegmentRecord> segments, std::span<const SegmentChoice> choices,
                 Bytes held) {
  StepCost cost{.held = held};
  for (std::size_t first = 0; first < segments.size();) {
    const bool checkpoints = choices[first].checkpoints;
    const std::span group = segments.subspan(first, checkpoints ? segments[first].group.size : 1);
    Bytes freed = checkpoints ? group.front().group.interior : 0;
    for (std::size_t i = 0; i < group.size(); ++i) {
      const Footprint& option = choices[first + i].option;
      const StepCost rerun = checkpoints ? rerun_cost(group, i, option) : StepCost();
      cost.peak = std::max(cost.peak, cost.held + std::max(group[i].peak_of(option), rerun.peak));
      cost.seconds += option.seconds + rerun.seconds;
      cost.held += group[i].held_by(option);
      if (checkpoints && option.can_rerun) freed += group[i].held_by(option);
    }
    cost.held -= freed;
    first += group.size();
  }
  return cost;
}

std::vector<SegmentChoice> StepTrace::taken() const {
  std::vector<SegmentChoice> choices;
  choices.reserve(segments.size());
  for (const SegmentRecord& s : segments) choices.push_back({s.taken, s.is_checkpointed});
  return choices;
}

Bytes StepTrace::peak_with(std::span<const SegmentChoice> choices) const {
  return std::max(gap, cost_of(segments, choices).peak);
}

Bytes StepTrace::leanest_peak() const {
  std::vector<SegmentChoice> choices;
  choices.reserve(segments.size());
  for (const SegmentRecord& s : segments)
    choices.push_back({s.options.all[s.options.leanest], s.group.size > 0});
  return peak_with(choices);
}

Bytes StepTrace::unoptimized_peak() const {
  std::vector<SegmentChoice> choices;
  choices.reserve(segments.size());
  for (const SegmentRecord& s : segments) choices.push_back({s.options.unoptimized});
  return peak_with(choices);
}

std::string StepTrace::describe_peak() const {
  const Bytes peak = measured_peak();
  const std::vector<SegmentChoice> choices = taken();
  const SegmentRecord* place = nullptr;
  for (std::size_t end = 0; end < segments.size() && place == nullptr;) {
    const std::size_t first =
        std::exchange(end, end + (choices[end].checkpoints ? segments[end].group.size : 1));
    if (cost_of(std::span(segments).first(end), choices).peak < peak) continue;
    place = &std::ranges::max_element(segments.begin() + static_cast<std::ptrdiff_t>(first),
                                      segments.begin() + static_cast<std::ptrdiff_t>(end), {},
                                      [](const SegmentRecord& s) { return s.peak_of(s.taken); })[0];
  }
  Bytes own = 0;
  if (place != nullptr && place->peak_of(place->taken) > place->taken.stash + place->gap) {
    const bool is_forward =
        place->peak_of(place->taken) == place->forward_base + place->forward_rise;
    own = is_forward ? place->forward_rise : place->taken.stash + place->backward_rise;
  }
  const auto row = [](Bytes bytes, const std::string& what) {
    return concat('\n', std::setw(12), size_text(bytes), "  ", what);
  };
  return concat(
      " It runs as segments. At that peak it holds:",
      row(peak - own,
          "between segments: their inputs, gradients, gathered weights and what Python holds"),
      own > 0 ? row(own, "inside " + place->name) : "");
}

}  // namespace lowtide
