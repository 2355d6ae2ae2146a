#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Its record names one forward node.
inline constexpr std::string_view kNativeBatchNormAction = "native_batch_norm";

// It is cuDNN's batch norm, in training.
bool is_cudnn_batch_norm(const Node& node);

// Replaces the node and its backward nodes by PyTorch's own batch norm, which saves the same
// statistics. cuDNN's also hands an opaque buffer to backward, so it cannot be in a fused kernel.
void native_batch_norm(Graph& graph, std::span<const Record> records,
                       std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
