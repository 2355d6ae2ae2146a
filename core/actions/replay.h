#pragma once

#include <span>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"

namespace lowtide {

// Carries out records of one action, all of which were found in `graph` as it is. It adds to
// `skipped` those that no longer apply, and leaves the graph correct whichever those are.
using RecordAction = void (*)(Graph& graph, std::span<const Record> records,
                              std::vector<SkippedRecord>& skipped);

// Applies the records in order, neighbours with one action together, and verifies the graph after
// each action. Throws GraphError for an unknown action.
std::vector<SkippedRecord> replay(Graph& graph, std::span<const Record> records);

}  // namespace lowtide
