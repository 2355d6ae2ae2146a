#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "core/fusion/partition.h"

namespace lowtide::fusion {

// Partitions of one graph have equal keys if decompose() cannot tell them apart, as it cannot
// those of equal layers. The graph must outlive this.
class PartitionKeys {
 public:
  explicit PartitionKeys(const Graph& graph);

  [[nodiscard]] std::string operator()(const Partition& partition);

 private:
  // These number all of a value or a node but for which values it refers to.
  int kind_of_value(ValueId id);
  int kind_of_node(NodeId id);
  int number(std::string description);

  const Graph& graph_;
  std::vector<int> value_kinds_, node_kinds_;  // kNone until they are asked for.
  std::unordered_map<std::string, int> numbers_;
};

}  // namespace lowtide::fusion
