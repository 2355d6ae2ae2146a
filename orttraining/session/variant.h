#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "core/actions/chunk/chunk_node.h"
#include "core/schedule/measurement.h"
#include "orttraining/executor/host.h"
#include "recompute/step/pipeline.h"
#include "recompute/step/plan_cache.h"

namespace lowtide {

class Offloader;
struct Executable;

// One way through the pipeline for a captured graph, with its costs and its schedules.
struct Variant {
  Variant(const Graph& captured, const PipelineOptions& options, std::shared_ptr<Host> host,
          const std::shared_ptr<Offloader>& offloader);
  Variant(const Variant&) = delete;
  Variant& operator=(const Variant&) = delete;

  [[nodiscard]] const Graph& graph() const;
  [[nodiscard]] std::function<void()> poller() const;

  // See chunked_usage().
  [[nodiscard]] Usage usage_for(const Usage& callers, bool all_sources = true) const;
  // The other way round, for one of Usage's vectors.
  [[nodiscard]] std::vector<bool> for_caller(std::vector<bool> by_output, bool is_seeded) const;
  // What lazy outputs take beside the plan, if the caller builds those that `built` marks, and
  // their copies of the weights that are stepped in backward.
  [[nodiscard]] Bytes built_bytes(const Bindings& sizes, const Usage& callers,
                                  const std::vector<bool>& built) const;
  // The most that one node reads, writes and works in. No schedule takes much less.
  [[nodiscard]] Bytes largest_step(const Bindings& sizes) const;

  // `scored` is the share of rows that a loss is expected not to ignore.
  void measure(const Bindings& sizes, const std::vector<c10::IValue>& inputs, double scored);

  const std::vector<Record> chunks;
  const Optimized optimized;
  const std::shared_ptr<const Executable> executable;
  const std::vector<LazyOutputSpec> lazy;
  const std::size_t captured_outputs;          // The graph's first ones.
  const std::vector<NodeId> same_as_captured;  // See same_nodes().
  std::map<int, std::vector<int>> users;       // By lazy output: see outputs_feeding().
  CostModel costs;
  PlanCache plans;
  int opaque_measurements_due = 0;  // So many of the next steps should measure the opaque ops.
};

// By node of `to`: the node of `from` with the same name and op, or kNone.
std::vector<NodeId> same_nodes(const Graph& to, const Graph& from);

}  // namespace lowtide
