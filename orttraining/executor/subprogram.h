#pragma once

#include <ATen/core/ivalue.h>

#include <span>
#include <vector>

#include "core/schedule/program.h"
#include "orttraining/executor/executable.h"

namespace lowtide {

// Runs the body of a node op by op, freeing each value after its last read.
class Subprogram {
 public:
  explicit Subprogram(Graph body, const std::shared_ptr<const DiskCache>& cache = {},
                      bool exact = true);

  // Takes one operand per input of the body, and returns its outputs.
  [[nodiscard]] std::vector<c10::IValue> run(std::span<const c10::IValue> operands,
                                             const Bindings& symbols) const;
  [[nodiscard]] std::vector<std::string> fallbacks() const { return executable_.fallbacks(); }

 private:
  Executable executable_;
  Program program_;
};

}  // namespace lowtide
