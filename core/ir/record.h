#pragma once

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide {

// One decision of an optimizer pass. A pass only finds these; core/actions/replay.h carries them
// out, with no matching and no search, both in the pipeline and when a saved graph is loaded.
struct Record {
  std::string action;
  std::vector<std::string> nodes;  // By node_name(), in the graph as the earlier records left it.
  std::map<std::string, std::string> parameters;
  bool operator==(const Record&) const = default;
};

// The value of one of the record's parameters. Empty if it has no such parameter.
std::string parameter(const Record& record, const std::string& key);

struct SkippedRecord {
  Record record;
  std::string reason;
};

// The name of the node's first value, which outlasts changes to other nodes. Empty if it has none.
std::string node_name(const Graph& graph, NodeId node);

// Finds nodes by node_name().
class NodeIndex {
 public:
  explicit NodeIndex(const Graph& graph);

  // The record's nodes. If one is gone, the result is empty and the record is added to `skipped`.
  std::vector<NodeId> find(const Record& record, std::vector<SkippedRecord>& skipped) const;

 private:
  std::unordered_map<std::string, NodeId> nodes_;
};

}  // namespace lowtide
