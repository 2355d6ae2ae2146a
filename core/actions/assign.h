#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"
#include "core/providers/provider.h"

namespace lowtide {

inline constexpr std::string_view kAssignAction = "assign";

// `moves` is false if the provider is the one that the nodes or the weight were captured on.
Record claim_record(const Provider& provider, bool moves, std::vector<std::string> nodes);
Record weight_record(const Provider& provider, bool moves, const std::string& label);
// The provider's name for each weight that the records place, by label.
std::map<std::string, std::string> weight_providers(std::span<const Record> records);

// By node: its annotation, or for a backward node without one, that of the call it differentiates.
std::vector<std::string> inherited_annotations(const Graph& graph);

// Gives nodes and weights to providers, and puts a copy wherever a tensor crosses between two.
// Arguments, outputs and tangents stay where they were captured, and gradients go to their weights.
void assign(Graph& graph, std::span<const Record> records, std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
