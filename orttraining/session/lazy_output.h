#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/actions/chunk/chunk_node.h"
#include "orttraining/executor/checksums.h"

namespace lowtide {

struct Executable;
class ChunkedKernel;

// One call's output that chunking has removed. It computes any of its rows, as the forward pass
// would have, from tensors that it holds, and turns their gradients into those of its ports.
class LazyOutput {
 public:
  // `outputs` are all of the graph's, and `users` those that are computed from this one. `built` is
  // set by note_built(). The call's budget has `spare` bytes left.
  LazyOutput(std::shared_ptr<const Executable> executable, const LazyOutputSpec& spec,
             const std::vector<c10::IValue>& inputs, const std::vector<at::Tensor>& outputs,
             Bindings symbols, std::shared_ptr<std::atomic<bool>> built, std::vector<int> users,
             Bytes spare);

  // Has the output's sizes, dtype and device.
  [[nodiscard]] const at::Tensor& placeholder() const { return placeholder_; }
  // Placeholders with autograd history. Empty if the output has no gradient.
  [[nodiscard]] const std::vector<at::Tensor>& ports() const { return ports_; }
  // See make_anchor(). Undefined if there are no ports.
  [[nodiscard]] const at::Tensor& anchor() const { return anchor_; }
  // See watch_gradient().
  [[nodiscard]] at::Tensor watch(const at::Tensor& values) const;
  [[nodiscard]] std::int64_t chunk_rows() const;
  // The budget has room for all rows and their gradient. It then has copies of all that it reads.
  [[nodiscard]] bool fits_whole() const { return fits_whole_; }
  // The model's own loss gives the output a gradient that does not pass through the caller's hands.
  [[nodiscard]] bool has_inner_gradient() const;

  // Throws Error if something that the rows are computed from has changed. Outside backward,
  // it waits for the device.
  void check() const;
  // Copies those sources that share memory with tensors which are about to change.
  void protect_from(const std::vector<at::Tensor>& changing);
  // Has its weights outlive their owner's freeing them, as FSDP does. Until then it takes no
  // memory.
  void share_weights();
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
    int checksum = kNone;  // An input has one, since it can change without a new version.
    bool changed = false;
  };

  [[nodiscard]] const ChunkedKernel& kernel(NodeId node) const;
  [[nodiscard]] std::vector<at::Tensor> tables(NodeId node) const;

  std::shared_ptr<const Executable> executable_;
  NodeId values_, pullback_;
  Bindings symbols_;
  std::shared_ptr<std::atomic<bool>> built_;
  std::vector<int> users_;
  at::Tensor placeholder_, anchor_;
  std::vector<at::Tensor> ports_;
  std::vector<Source> sources_;
  bool fits_whole_ = false;
  std::optional<Checksums> checksums_;
};

}  // namespace lowtide
