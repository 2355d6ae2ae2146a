#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/ir/graph.h"
#include "core/onnx/decisions.h"
#include "core/schedule/program.h"

namespace lowtide {

struct ReplayOptions {
  bool records = true;  // If false, all are skipped but those that assign providers.
  // If either of these is given, a new assignment takes the place of the saved one.
  // The providers' devices, in the order in which they claim nodes. To the rules, all but the last
  // are GPUs. By default they are the graph's GPUs and then the CPU.
  std::vector<std::string> providers;
  std::string layer_assignment;
};

// A saved graph with its decisions carried out.
struct Restored {
  Graph graph;
  Schedule schedule;
  Bindings sizes;  // Complete.
  Usage usage;
  std::vector<Bytes> scratch;        // By node, at `sizes`.
  std::vector<std::string> notices;  // Each way in which this is not what was saved.
};

// Assigns providers, replays the other records and finds the saved schedule's nodes, with no
// matching and no search. Throws GraphError for an unknown action.
Restored restore(Graph graph, const Decisions& decisions, const ReplayOptions& options = {});

// The parts of that. Each takes the graph that the records gave.

// Where the graph has come out otherwise, what computes the same values runs at the same places.
// The text is empty if the schedule is the saved one.
std::pair<Schedule, std::string> saved_schedule(const Graph& graph, const Decisions& decisions);
// That of a step that begins without gradients, and leaves lazy outputs alone.
Usage saved_usage(const Graph& graph, const Decisions& decisions);
// The least workspace of any node, which is what the step holds beside its graph's tensors.
Bytes saved_overhead(const Decisions& decisions);
std::vector<Bytes> saved_scratch(const Graph& graph, const Decisions& decisions,
                                 const Bindings& sizes);

// "skipped fuse of %v12 and 3 more: its node %v13 is gone"
std::string describe(const SkippedRecord& skipped);

}  // namespace lowtide
