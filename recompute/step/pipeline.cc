#include "recompute/step/pipeline.h"

#include <algorithm>
#include <utility>

#include "core/actions/assign.h"
#include "core/actions/chunk/chunk_fusion.h"
#include "core/actions/fuse.h"
#include "core/actions/replay.h"
#include "core/error.h"
#include "core/ir/simplify.h"
#include "core/ir/verifier.h"
#include "recompute/fusion/batch_norms.h"
#include "recompute/fusion/chunk_bodies.h"
#include "recompute/fusion/planned_fusion.h"
#include "recompute/plans/pinned_schedule.h"
#include "recompute/plans/saved_plan.h"
#include "recompute/rewrite/adapters.h"
#include "recompute/rewrite/padding.h"

namespace lowtide {
namespace {

// Carries out what a pass has decided for `result.graph`.
void commit(std::vector<Record> records, Optimized& result) {
  for (const SkippedRecord& skipped : replay(result.graph, records)) {
    result.warnings.push_back(concat(skipped.record.action, " was skipped: ", skipped.reason));
  }
  std::ranges::move(records, std::back_inserter(result.records));
}

// Replays the records of a saved plan, if they give the graph that its schedule is for.
bool follow_saved(const Plan& plan, bool exact, Optimized& result) {
  const auto decline = [&](std::string_view why) {
    result.warnings.push_back(concat(plan.source, ": its \"schedule\" ", why,
                                     ", so its rules apply instead; memory and time may differ "
                                     "from the saved run"));
    return false;
  };
  const std::vector<Record>& records = plan.schedule->records;
  if (exact && !records.empty()) return decline("was not saved with exact=True");
  const auto fusion = std::ranges::find_if(records, [](const Record& record) {
    return record.action == kFuseBackward || record.action == kFuseForward ||
           record.action == kFuseInChunks;
  });
  Graph plain = result.graph;
  Graph fused;
  try {
    const bool is_whole = replay(plain, {records.begin(), fusion}).empty() &&
                          replay(fused = plain, {fusion, records.end()}).empty();
    if (!is_whole || fingerprint(Activations(fused)) != plan.schedule->fingerprint) {
      return decline("was saved for a different graph");
    }
  } catch (const GraphError& error) {
    throw PlanError(plan.source, 0, 0, concat("its \"records\" are invalid: ", error.what()));
  }
  result.plain = std::move(plain);
  result.graph = std::move(fused);
  std::ranges::copy(records, std::back_inserter(result.records));
  return true;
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
    if (graph.is_input(storage)) continue;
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

Plan Optimized::plan_for(const Schedule& planned) const {
  // The transfers of weights are timed anew, for whichever are on the host then.
  const Schedule schedule = without_streaming(graph, planned);
  // Where nodes run is for each wrapper to decide.
  std::vector<Record> changes = records;
  std::erase_if(changes, [](const Record& record) { return record.action == kAssignAction; });
  if (changes.empty()) return lowtide::plan_for(graph, schedule);
  return lowtide::plan_for(graph, schedule, std::move(changes), plain, unfused(schedule));
}

Optimized optimize(Graph graph, const PipelineOptions& options) {
  Optimized result{.graph = std::move(graph)};
  commit(find_assignment(result.graph, options.placement, result.warnings), result);

  RecomputeOptions recompute = options.recompute;
  std::optional<PinnedSchedule>& pinned = recompute.plan.schedule;
  if (pinned && recompute.level == 0 && !follow_saved(recompute.plan, options.exact, result)) {
    pinned.reset();
  }
  RecomputeResult asked;
  result.is_saved = pinned && recompute.level == 0;
  if (result.is_saved) {
    asked = optimize_memory(result.graph, recompute);
  } else {
    if (!options.exact && !options.without.contains("rewrite")) {
      commit(find_causal_masks(result.graph), result);
      commit(find_attention(result.graph, options.has_attention_kernel), result);
      commit(find_padding(result.graph), result);
      for (const Pass& find : adapter_passes(options.has_attention_kernel)) {
        commit(find(result.graph), result);
      }
    }

    commit(options.chunks, result);

    if (!options.exact && !options.without.contains("fuse")) {
      commit(find_fusable_batch_norms(result.graph), result);
    }

    result.plain = result.graph;
    asked = optimize_memory(result.plain, recompute);
    if (!options.exact && !options.without.contains("fuse")) {
      std::ranges::move(fuse(result.graph, limits_from(result.plain, asked, options.has_budget)),
                        std::back_inserter(result.records));
      std::ranges::move(fuse_chunk_bodies(result.graph), std::back_inserter(result.records));
      asked = carried_over(result.plain, result.graph, std::move(asked));
    }
  }
  std::ranges::move(asked.warnings, std::back_inserter(result.warnings));
  result.preferred = std::move(asked.schedule);
  result.demands = std::move(asked.demands);
  result.members = plain_members(result.plain, result.graph);
  return result;
}

}  // namespace lowtide
