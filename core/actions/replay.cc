#include "core/actions/replay.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "core/actions/assign.h"
#include "core/actions/attention/causal_flag.h"
#include "core/actions/attention/flash_attention.h"
#include "core/actions/chunk/chunk.h"
#include "core/actions/chunk/chunk_fusion.h"
#include "core/actions/fold_products.h"
#include "core/actions/fuse.h"
#include "core/actions/narrow_product.h"
#include "core/actions/native_batch_norm.h"
#include "core/actions/pack/pack_rows.h"
#include "core/actions/pad_product.h"
#include "core/error.h"
#include "core/ir/simplify.h"
#include "core/ir/verifier.h"

namespace lowtide {
namespace {

RecordAction find_action(const std::string& name) {
  static const std::map<std::string_view, RecordAction> actions{
      {kAssignAction, assign},
      {kFuseBackward, apply_fusion},
      {kFuseForward, apply_fusion},
      {kCausalFlagAction, causal_flag},
      {kFlashAttentionAction, flash_attention},
      {kPadProductAction, pad_product},
      {kDropCastAction, drop_cast},
      {kScaleResultsAction, scale_results},
      {kNarrowProductAction, narrow_product},
      {kFoldSumAction, fold_sum},
      {kChunkAction, chunk_regions},
      {kChunkQueriesAction, chunk_regions},
      {kChunkHeadsAction, chunk_regions},
      {kFuseInChunks, fuse_in_chunks},
      {packing::kPackRowsAction, packing::pack_rows},
      {kNativeBatchNormAction, native_batch_norm},
  };
  const auto found = actions.find(name);
  if (found == actions.end()) {
    throw GraphError(concat("a record has the unknown action \"", name, "\""));
  }
  return found->second;
}

}  // namespace

std::vector<SkippedRecord> replay(Graph& graph, std::span<const Record> records) {
  std::vector<SkippedRecord> skipped;
  while (!records.empty()) {
    const std::string& action = records.front().action;
    const auto end =
        std::ranges::find_if(records, [&](const Record& other) { return other.action != action; });
    find_action(action)(graph, {records.begin(), end}, skipped);
    mark_pointwise(graph);
    try {
      verify(graph);
    } catch (const GraphError& error) {
      throw GraphError(concat("after ", action, ": ", error.what()));
    }
    records = {end, records.end()};
  }
  return skipped;
}

}  // namespace lowtide
