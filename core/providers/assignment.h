#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/record.h"
#include "core/providers/layer_rules.h"
#include "core/providers/node_statistics.h"
#include "core/providers/provider.h"

namespace lowtide {

struct PlacementOptions {
  // In the order in which they claim nodes. The last one takes whatever is left; one between the
  // first and the last takes only what rules give it, unless it has a limit. None: no assignment.
  std::vector<Provider> providers;
  std::string home = "cpu";  // The device that the model was captured on. Only its nodes move.
  LayerRules rules;
  std::map<std::string, Bytes> limits;  // By a provider's name. It stays strictly below.
  NodeStatistics statistics;
  // By label: the parameters that may move, each with the provider that an earlier graph has
  // settled it on, or with no name.
  std::map<std::string, std::string> weights;
};

// Lets providers claim single nodes, and gives each weight to the provider of its first reader.
// It comes before every other pass, so that those see plain nodes, their providers and the copies.
std::vector<Record> find_assignment(const Graph& graph, const PlacementOptions& options,
                                    std::vector<std::string>& warnings);

}  // namespace lowtide
