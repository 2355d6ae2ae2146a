#pragma once

#include <vector>

#include "core/ir/dataflow.h"
#include "core/ir/graph.h"
#include "core/providers/node_statistics.h"

namespace lowtide {

// Indices of providers.
struct Placement {
  std::vector<int> nodes;    // By node. That of a view has no meaning.
  std::vector<int> inputs;   // By input.
  std::vector<int> outputs;  // By output: where the caller gets it.
};

// Says how much memory a placement takes on one provider, at the sizes of capture. A weight counts
// once there, however many nodes read it.
class Accountant {
 public:
  enum class Basis : std::uint8_t {
    kStatistics,  // The sum of the nodes' rows. A node without one costs nothing.
    kLifetimes,   // The peak of a step in eager's order, with its weights, inputs and gradients.
    kFormula,     // ONNX Runtime's: 1.5 times each node's new weights and results of fixed size.
  };

  // Uses the statistics if they name any node; else lifetimes, if there is a step to schedule.
  Accountant(const Graph& graph, const NodeStatistics& statistics);

  [[nodiscard]] Basis basis() const { return basis_; }
  [[nodiscard]] Bytes need(const Placement& placement, int provider) const;

 private:
  [[nodiscard]] Bytes by_formula(const Placement& placement, int provider) const;
  [[nodiscard]] Bytes by_lifetimes(const Placement& placement, int provider) const;

  const Graph& graph_;
  Dataflow flow_;
  Basis basis_ = Basis::kFormula;
  std::vector<Bytes> bytes_;     // By value.
  std::vector<Bytes> recorded_;  // By node.
};

}  // namespace lowtide
