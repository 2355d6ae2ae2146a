#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "core/actions/chunk/chunk_node.h"
#include "orttraining/executor/kernel.h"

namespace lowtide {

class DiskCache;
class Subprogram;

// If the symbols bind this name, a chunked node stops after that many chunks and skips no row. That
// shows its workspace and its pace at a fraction of its cost. Its results are then meaningless.
inline constexpr const char* kTrialChunks = "lowtide.trial_chunks";

// Runs a `lowtide.chunked` node. Its parts also serve a lazy output, a chunk at a time.
class ChunkedKernel final : public Kernel {
 public:
  struct Rows {
    std::int64_t begin = 0, count = 0;
    at::Tensor index;  // If defined, it lists the rows, and `begin` means nothing.
    bool may_repeat = false;
  };

  // `cache` is for the fused kernels of the body, and may be null.
  ChunkedKernel(const Node& node, const std::shared_ptr<const DiskCache>& cache);
  ~ChunkedKernel() override;

  void run(std::span<const c10::IValue> operands, const Bindings& symbols, const at::Tensor& out,
           std::vector<c10::IValue>& results) const override;
  void list_fallbacks(std::vector<std::string>& reasons) const override;

  [[nodiscard]] const ChunkedNode& loop() const { return loop_; }
  // The operands, with one dimension for the rows of those that have them, if that is cheap.
  [[nodiscard]] std::vector<at::Tensor> tables(std::span<const c10::IValue> operands,
                                               const Bindings& symbols) const;
  // Runs the body. A defined `first` holds just these rows of the first operand.
  [[nodiscard]] std::vector<c10::IValue> run_chunk(const std::vector<at::Tensor>& tables,
                                                   const Rows& rows, Bindings symbols,
                                                   const at::Tensor& first = {}) const;
  // Adds what run_chunk() gave to `totals`, which starts out empty.
  void add(std::vector<c10::IValue> pieces, const Rows& rows, const Bindings& symbols,
           std::vector<at::Tensor>& totals) const;
  // Turns the totals into the node's results.
  void finish(const Bindings& symbols, std::vector<at::Tensor>& totals) const;

 private:
  // Where one of the body's inputs or outputs has the rows.
  struct Layout {
    int axis = kNone;  // kNone for a whole operand, and for a sum.
    std::size_t rank = 0;
    // The rows are that dimension alone, and cannot be flattened with those before it.
    bool is_block = false;
    std::int64_t entries = 1;  // Of a block's dimension, for each row.
    // A block's dimensions in memory, from the outermost. Empty if they are in their own order.
    std::vector<std::int64_t> order;

    Layout(const ChunkedNode& loop, const Graph& body, ValueId id);
    [[nodiscard]] at::Tensor block_of(const at::Tensor& whole, const Rows& rows) const;
    [[nodiscard]] at::Tensor empty(at::IntArrayRef sizes, const at::TensorOptions& options) const;
  };

  struct Piece {
    Layout layout;
    bool product = false;  // The body gives the two factors of this sum's term.
    at::TensorOptions options;
    at::ScalarType summed = at::kFloat;  // The type in which its terms add up, if it has no axis.
  };

  [[nodiscard]] at::Tensor empty_total(std::size_t i, const Bindings& symbols,
                                       bool skips_rows) const;
  [[nodiscard]] std::vector<at::Tensor> first_totals(const Bindings& symbols, bool skips_rows,
                                                     const at::Tensor& first) const;

  ChunkedNode loop_;
  std::vector<Layout> layouts_;  // By operand.
  std::vector<Piece> pieces_;    // By result.
  std::unique_ptr<Subprogram> body_;
};

}  // namespace lowtide
