#pragma once

#include <string>

#include "recompute/segments/step_trace.h"
#include "recompute/select/memory_optimizer.h"

// What the user's plan and level ask of each segment of a step.
namespace lowtide {

// Segments with equal graphs get equal schedules from it, whatever their names and module paths.
bool treats_segments_alike(const RecomputeOptions& options);

// For the graph of the segment of that name. A level recomputes all that lies within a layer.
RecomputeOptions segment_options(const RecomputeOptions& options, const std::string& name,
                                 bool is_in_layer);

// Whether to checkpoint the group of that number, counted from the step's first.
bool checkpoints_group(const RecomputeOptions& options, std::size_t number, bool is_layer);

// The same question for a recorded stretch of Python, which is dropped or kept as a whole.
bool recomputes_stretch(const RecomputeOptions& options, const std::string& name);
bool recomputes_stretches(const RecomputeOptions& options);  // Any of them.
Plan stretch_plan(bool is_recomputed);
// Keeping and recomputing a stretch with that many bytes of saved tensors.
SegmentOptions stretch_options(Bytes bytes, bool is_on_cpu, bool prefers_recomputing);

// `path` within the module at `to`, where it was within that at `from`. Other paths stay.
std::string rebased_path(const std::string& path, const std::string& from, const std::string& to);
// Moves the graph's scopes and the labels of its weights to the module at `to`.
void rebase(Graph& graph, const std::string& to);

}  // namespace lowtide
