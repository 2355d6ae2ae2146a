#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <span>
#include <vector>

#include "core/ir/graph.h"
#include "orttraining/executor/kernel.h"

namespace lowtide {

// One node's op, resolved in PyTorch's dispatcher, with its constant arguments converted once.
class AtenKernel final : public Kernel {
 public:
  // Throws GraphError if the op is unknown or the arguments do not fit its schema.
  explicit AtenKernel(const Node& node);
  ~AtenKernel() override;

  void run(std::span<const c10::IValue> operands, const Bindings& symbols, const at::Tensor& out,
           std::vector<c10::IValue>& stack) const override;

 private:
  class Overload;
  std::unique_ptr<Overload> plain_, with_out_;
};

}  // namespace lowtide
