#pragma once

#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/measurement.h"
#include "recompute/cost/cost_table.h"
#include "recompute/cost/roofline.h"

namespace lowtide {

// The costs of a graph's nodes at any sizes. A node that has been measured is scaled from the
// nearest sizes: its time by the roofline, and its workspace by the operand that grew most, which
// errs on the high side. Any other node gets the roofline's time and the workspace that it
// declares.
class CostModel {
 public:
  // The graph must outlive the model. `overhead` is added to every node's workspace.
  explicit CostModel(const Graph& graph, Bytes overhead = 0);

  [[nodiscard]] bool has_samples() const { return !samples_.empty(); }
  // Something has been measured at sizes within a factor of two of these, and on a GPU no smaller.
  [[nodiscard]] bool covers(const Bindings& sizes) const;
  void add(const Bindings& sizes, Measurements measurements);
  [[nodiscard]] CostTable at(const Bindings& sizes) const;

 private:
  struct Sample {
    Measurements measurements;
    std::vector<Work> work;        // By node.
    std::vector<double> elements;  // By value.
    double total = 0;              // Of the values that are not inputs.
  };

  [[nodiscard]] Sample sample_at(const Bindings& sizes) const;
  [[nodiscard]] bool may_stand_for(const Sample& sample, double total) const;
  [[nodiscard]] std::vector<const Sample*> nearest_first(const Sample& wanted) const;

  const Graph& graph_;
  Bytes overhead_;
  bool on_cpu_;
  Roofline roofline_;
  std::vector<Sample> samples_;
};

}  // namespace lowtide
