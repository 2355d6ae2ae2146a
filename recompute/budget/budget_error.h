#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/schedule/simulate.h"

namespace lowtide {

// No schedule fits the budget.
class BudgetError : public Error {
 public:
  // `cause` follows the sentence that gives the two sizes, and names what sets the minimum.
  BudgetError(Bytes budget, Bytes minimum, const std::string& cause);

  // The smallest budget that works.
  [[nodiscard]] Bytes minimum_bytes() const { return minimum_bytes_; }

  [[nodiscard]] const std::string& cause() const { return *cause_; }

 private:
  Bytes minimum_bytes_;
  std::shared_ptr<const std::string> cause_;  // An exception's copy must not throw.
};

// A `cause` that lists the largest tensors at the program's peak.
std::string describe_peak(const Graph& graph, const Program& program, const Bindings& sizes,
                          const Usage& usage, const std::vector<Bytes>& scratch);

}  // namespace lowtide
