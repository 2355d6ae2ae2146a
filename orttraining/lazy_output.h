#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/actions/chunk_node.h"

namespace lowtide {

struct Executable;
class ChunkedKernel;

// What a lazy output holds on the device for each input that it is computed from, at most.
inline constexpr Bytes kChecksumBytes = 2560;

// One call's output that chunking has removed. It computes any of its rows, as the forward pass
// would have, from tensors that it holds, and turns their gradients into those of its ports.
class LazyOutput {
 public:
  // `outputs` are all of the graph's. `built` is set by note_built().
  LazyOutput(std::shared_ptr<const Executable> executable, const LazyOutputSpec& spec,
             const std::vector<c10::IValue>& inputs, const std::vector<at::Tensor>& outputs,
             Bindings symbols, std::shared_ptr<std::atomic<bool>> built);

  // Has the output's sizes, dtype and device.
  [[nodiscard]] const at::Tensor& placeholder() const { return placeholder_; }
  // Placeholders with autograd history. Empty if the output has no gradient.
  [[nodiscard]] const std::vector<at::Tensor>& ports() const { return ports_; }
  [[nodiscard]] std::int64_t chunk_rows() const;
  // The model's own loss gives the output a gradient that does not pass through the caller's hands.
  [[nodiscard]] bool has_inner_gradient() const;

  // Throws Error if something that the rows are computed from has changed. Waits for the device.
  void check() const;
  // Copies those sources that share memory with tensors which are about to change.
  void protect_from(const std::vector<at::Tensor>& changing);
  // The caller holds all rows at once, which later calls should plan for.
  void note_built() { *built_ = true; }

  // `index` numbers the rows through all dimensions but the last. The result is a matrix.
  [[nodiscard]] at::Tensor rows(const at::Tensor& index) const;
  // Adds what the gradient of some rows gives each port to `totals`, which starts out empty.
  void pull(const at::Tensor& index, const at::Tensor& gradient,
            std::vector<at::Tensor>& totals) const;

 private:
  struct Source {
    ValueId value = kNone;
    at::Tensor tensor;
    std::optional<std::int64_t> version;
    at::Tensor checksum;  // Of an input's, since it can change without a new version.
    bool changed = false;
  };

  [[nodiscard]] const ChunkedKernel& kernel(NodeId node) const;
  [[nodiscard]] std::vector<at::Tensor> tables(NodeId node) const;

  std::shared_ptr<const Executable> executable_;
  NodeId values_, pullback_;
  Bindings symbols_;
  std::shared_ptr<std::atomic<bool>> built_;
  at::Tensor placeholder_;
  std::vector<at::Tensor> ports_;
  std::vector<Source> sources_;
};

}  // namespace lowtide
