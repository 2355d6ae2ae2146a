#pragma once

#include <ATen/core/ivalue.h>

#include <span>
#include <string>
#include <vector>

#include "core/ir/expr.h"

namespace lowtide {

// What computes one node. Several threads may run it at once.
class Kernel {
 public:
  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  // Replaces `results` with the node's, tensor lists flattened. A defined `out` is a dead operand,
  // one of reusable_operands(), that should receive the first result.
  virtual void run(std::span<const c10::IValue> operands, const Bindings& symbols,
                   const at::Tensor& out, std::vector<c10::IValue>& results) const = 0;
  // Adds why, if it has had to run in a slower way than was planned.
  virtual void list_fallbacks(std::vector<std::string>& /*reasons*/) const {}
};

}  // namespace lowtide
