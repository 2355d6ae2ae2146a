#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "core/actions/attention/attention_formula.h"
#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

inline constexpr std::string_view kFlashAttentionAction = "flash_attention";

enum class AttentionKernel : std::uint8_t { kCpuFlash, kCudaFlash, kCudaEfficient };

// Attention that is written as separate ops: what a "flash_attention" record says.
struct AttentionMatch {
  enum class Mask : std::uint8_t {
    kNone,
    kCausal,
    kAdded,   // A huge negative number is added to the hidden scores, which still get gradients.
    kFilled,  // It replaces them.
  };

  // Queries times keys, its softmax, and probabilities times values.
  NodeId scores = kNone, softmax = kNone, output = kNone;
  // The products that give gradients. Each is kNone if nothing needs it.
  NodeId of_probabilities = kNone, of_query = kNone, of_key = kNone, of_value = kNone;
  AttentionKernel kernel = AttentionKernel::kCpuFlash;
  double scale = 1;
  Mask mask = Mask::kNone;
  AttentionFormula formula;
  // For kAdded and kFilled.
  ValueId condition = kNone;
  bool hides = false;     // The condition is true where a score is hidden.
  bool infinite = false;  // So a row that is all hidden gives NaN, and not an even mixture.
};

Record to_record(const Graph& graph, const AttentionMatch& match);

// `nodes` are the record's, and `values` finds a value by its name. Nothing if it is malformed.
std::optional<AttentionMatch> from_record(const Record& record, const std::vector<NodeId>& nodes,
                                          const std::unordered_map<std::string, ValueId>& values);

// The types of the nodes are those of attention that the kernel takes.
bool is_well_typed(const Graph& graph, const AttentionMatch& match);

}  // namespace lowtide
