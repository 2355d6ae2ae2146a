#include "orttraining/pipeline.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/replay.h"
#include "core/simplify.h"
#include "core/verifier.h"
#include "recompute/fusion/planned_fusion.h"

namespace lowtide {
namespace {

// Carries out what a pass has decided for `result.graph`.
void commit(std::vector<Record> records, Optimized& result) {
  for (const SkippedRecord& skipped : replay(result.graph, records)) {
    result.warnings.push_back(concat(skipped.record.action, " was skipped: ", skipped.reason));
  }
  std::ranges::move(records, std::back_inserter(result.records));
}

}  // namespace

Schedule Optimized::unfused(const Schedule& schedule) const {
  Schedule result;
  std::vector<std::size_t> position = {0};  // By position in `schedule`.
  for (std::size_t at = 0; at < schedule.runs.size(); ++at) {
    std::ranges::copy(members[schedule.runs[at]], std::back_inserter(result.runs));
    if (at < schedule.backward_begin) result.backward_begin = result.runs.size();
    position.push_back(result.runs.size());
  }
  if (schedule.transfers.empty()) return result;
  const std::vector<bool> held = held_storages(Activations(plain), result);
  for (const auto& [storage, store, release, fetch] : schedule.transfers) {
    const auto same = std::ranges::find(plain.values, graph.values[storage].name, &Value::name);
    const auto twin = static_cast<ValueId>(same - plain.values.begin());
    // A fused node may rebuild for itself what is stashed for a later one.
    if (held[twin])
      result.transfers.push_back({twin, position[store], position[release], position[fetch]});
  }
  return result;
}

Graph simplified(Graph captured) {
  remove_dead_nodes(captured);
  mark_pointwise(captured);
  verify(captured);
  return captured;
}

Optimized optimize(Graph graph, const PipelineOptions& options) {
  Optimized result{.graph = std::move(graph)};
  // Assign.
  commit(find_assignment(result.graph, options.placement, result.warnings), result);

  // Rewrite.

  // Chunk.

  // Plan and fuse.
  result.plain = result.graph;
  RecomputeResult asked = optimize_memory(result.plain, options.recompute, {});
  if (!options.exact && !asked.is_pinned) {
    std::ranges::move(fuse(result.graph, limits_from(result.plain, asked, options.has_budget)),
                      std::back_inserter(result.records));
    asked = carried_over(result.plain, result.graph, std::move(asked));
  }
  std::ranges::move(asked.warnings, std::back_inserter(result.warnings));
  result.preferred = std::move(asked.schedule);
  result.demands = std::move(asked.demands);
  result.members = plain_members(result.plain, result.graph);
  return result;
}

}  // namespace lowtide
