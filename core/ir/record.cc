#include "core/ir/record.h"

#include <utility>

#include "core/error.h"

namespace lowtide {

std::string parameter(const Record& record, const std::string& key) {
  const auto found = record.parameters.find(key);
  return found == record.parameters.end() ? "" : found->second;
}

std::string node_name(const Graph& graph, NodeId node) {
  const std::vector<ValueId> defined = defined_values(graph.nodes[node]);
  return defined.empty() ? "" : graph.values[defined.front()].name;
}

NodeIndex::NodeIndex(const Graph& graph) {
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (std::string name = node_name(graph, n); !name.empty()) nodes_.emplace(std::move(name), n);
  }
}

std::vector<NodeId> NodeIndex::find(const Record& record,
                                    std::vector<SkippedRecord>& skipped) const {
  std::vector<NodeId> found;
  for (const std::string& name : record.nodes) {
    const auto at = nodes_.find(name);
    if (at == nodes_.end()) {
      skipped.push_back({record, concat("its node %", name, " is gone")});
      return {};
    }
    found.push_back(at->second);
  }
  return found;
}

}  // namespace lowtide
