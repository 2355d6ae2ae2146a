#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"
#include "core/providers/assignment.h"
#include "core/schedule/schedule.h"
#include "flash_attn/attention_patterns.h"
#include "recompute/plans/plan_table.h"
#include "recompute/select/memory_optimizer.h"

// The passes between capture and the budget planner. They need no LibTorch.
namespace lowtide {

class DiskCache;

struct PipelineOptions {
  RecomputeOptions recompute;
  bool has_budget = false;  // Otherwise nothing is recomputed but what `recompute` asks for.
  bool exact = false;       // Nothing may change rounding.
  // An output may be left out by chunking. Inside a layer its reader would only build it again.
  bool allows_lazy_outputs = true;
  PlacementOptions placement;
  KernelProbe has_attention_kernel;
  std::vector<Record> chunks;  // One of chunkings(). The step planner chooses it.
  // Of "rewrite", "chunk" and "fuse", those to leave out.
  std::set<std::string, std::less<>> without;
  std::shared_ptr<const DiskCache> cache;  // May be null.
};

struct Optimized {
  Graph plain;  // After every pass but fusion. Plans and reports speak of its nodes.
  Graph graph;  // What runs.
  // Replayed on the simplified graph, these give `graph`.
  std::vector<Record> records;
  std::vector<std::vector<NodeId>> members;  // By node of `graph`: the plain nodes that it runs.
  Schedule preferred;                        // What the plan asks for.
  std::vector<Demand> demands;               // By value of `graph`. Empty if the plan has none.
  bool is_saved = false;                     // `preferred` is the schedule of a saved plan.
  std::vector<std::string> warnings;

  // The runs of plain nodes that a schedule of `graph` amounts to.
  [[nodiscard]] Schedule unfused(const Schedule& schedule) const;
  // A plan from which optimize() makes `graph` and that schedule of it again.
  [[nodiscard]] Plan plan_for(const Schedule& planned) const;
};

// Without dead nodes, and with the ops marked that may overwrite an operand.
Graph simplified(Graph captured);

// Takes a simplified graph through the passes.
Optimized optimize(Graph graph, const PipelineOptions& options);

}  // namespace lowtide
