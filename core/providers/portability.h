#pragma once

#include <string>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide {

// Says which nodes and weights of a captured graph can leave the device that they were captured on.
class Portability {
 public:
  explicit Portability(const Graph& graph);

  // The node has a kernel on CPUs and GPUs alike, with results of the same types. A random op never
  // has, since each device has a stream of its own.
  [[nodiscard]] bool can_move(NodeId node) const;
  // The input is a parameter that the graph neither changes nor returns.
  [[nodiscard]] bool can_move_input(int index) const;

 private:
  const Graph& graph_;
  std::vector<bool> addressed_;  // By root: an op reaches into its storage by position.
  std::vector<bool> exposed_;    // By root: it is returned or updated.
};

// That of the node's first tensor result, or else of its first operand, or else the CPU.
std::string device_of(const Graph& graph, NodeId node);

// The operand is a number in host memory, which a kernel on any device takes as it is.
bool is_host_scalar(const Value& operand, const std::string& device);

// The argument names `device`, with or without its index.
bool names_device(const Argument& argument, const std::string& device);

}  // namespace lowtide
