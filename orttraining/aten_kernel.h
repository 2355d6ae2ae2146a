#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <span>
#include <vector>

#include "core/graph.h"

namespace lowtide {

// One node's op, resolved in PyTorch's dispatcher, with its constant arguments converted once.
class AtenKernel {
 public:
  // Throws GraphError if the op is unknown or the arguments do not fit its schema.
  explicit AtenKernel(const Node& node);
  AtenKernel(AtenKernel&&) noexcept;
  AtenKernel& operator=(AtenKernel&&) noexcept;
  ~AtenKernel();

  // Leaves the results in `stack`, with tensor lists flattened. A defined `out` receives the result
  // of a pointwise node.
  void run(std::span<const c10::IValue> operands, const Bindings& symbols, const at::Tensor& out,
           std::vector<c10::IValue>& stack) const;

 private:
  class Overload;
  std::unique_ptr<Overload> plain_, with_out_;
};

}  // namespace lowtide
