#pragma once

#include <span>
#include <vector>

#include "core/actions/attention/attention_match.h"

namespace lowtide {

// Has a fused kernel give the results of each match's last products. The nodes between then die.
void flash_attention(Graph& graph, std::span<const Record> records,
                     std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
