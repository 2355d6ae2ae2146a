#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/actions/chunk/chunk_node.h"
#include "core/schedule/program.h"
#include "recompute/step/pipeline.h"

namespace lowtide {

struct LoweredPlan {
  Schedule schedule;
  Program program;
};

std::shared_ptr<const LoweredPlan> lowered_plan(const Graph& graph, Schedule schedule);

// A captured graph after the passes, whole or chunked in one way. It never changes.
struct Variant {
  Variant(const Graph& captured, const PipelineOptions& options);

  [[nodiscard]] const Graph& graph() const { return optimized.graph; }

  // See chunked_usage().
  [[nodiscard]] Usage usage_for(const Usage& callers, bool all_sources = true) const;
  // The other way round, for one of Usage's vectors.
  [[nodiscard]] std::vector<bool> for_caller(std::vector<bool> by_output, bool is_seeded) const;
  // What lazy outputs take beside the plan, if the caller builds those that `built` marks, and
  // their copies of the weights that are stepped in backward.
  [[nodiscard]] Bytes built_bytes(const Bindings& sizes, const Usage& callers,
                                  const std::vector<bool>& built) const;
  // The most that one node reads, writes and works in. No schedule takes much less.
  [[nodiscard]] Bytes largest_step(const Bindings& sizes, const Usage& usage = {}) const;

  std::vector<Record> chunks;
  Optimized optimized;
  std::vector<LazyOutputSpec> lazy;
  std::size_t captured_outputs;           // The graph's first ones.
  std::vector<NodeId> same_as_captured;   // See same_nodes().
  std::map<int, std::vector<int>> users;  // By lazy output: see outputs_feeding().
  // Eager's order, and what the user's plan asks for. They are one object if they are equal.
  std::shared_ptr<const LoweredPlan> keeping, preferred;
  bool asks_offload;  // The user's plan does.
};

// By node of `to`: the node of `from` with the same name and op, or kNone.
std::vector<NodeId> same_nodes(const Graph& to, const Graph& from);

}  // namespace lowtide
