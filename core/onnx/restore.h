#pragma once

#include <string>
#include <vector>

#include "core/graph.h"
#include "core/onnx/decisions.h"
#include "core/program.h"

namespace lowtide {

// A saved graph with its decisions carried out.
struct Restored {
  Graph graph;
  Schedule schedule;
  Bindings sizes;  // Complete.
  Usage usage;
  std::vector<Bytes> scratch;  // By node, at `sizes`.
  std::vector<SkippedRecord> skipped;
  std::string schedule_notice;  // Empty if the schedule is the saved one.
};

// Replays the records and finds the saved schedule's nodes, with no matching and no search. Where
// the graph has come out otherwise, the schedule is adapted: what computes the same values runs at
// the same places. Throws GraphError for an unknown action.
Restored restore(Graph graph, const Decisions& decisions);

// "fuse of %v12 and 3 more nodes: its node %v13 is gone"
std::string describe(const SkippedRecord& skipped);

}  // namespace lowtide
