#include "orttraining/kernels/chunked_kernel.h"

#include <ATen/TensorIndexing.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/actions/node_builder.h"
#include "core/error.h"
#include "core/ir/simplify.h"
#include "orttraining/executor/subprogram.h"
#include "orttraining/executor/tensors.h"
#include "orttraining/kernels/cpu_product.h"

namespace lowtide {
namespace {

// Of a sum, at a time, where its terms need a temporary.
constexpr std::int64_t kBlockElements = 1 << 18;

// Rows with more elements, such as a slice of a teacher's scores, are not copied to flatten them.
constexpr std::int64_t kWidestCopied = 256;

at::ScalarType summing_type(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 ? at::kFloat : type;
}

// `lead`, and then the last `tail` sizes of the tensor.
at::DimVector with_tail(at::DimVector lead, const at::Tensor& tensor, std::size_t tail) {
  const at::IntArrayRef sizes = tensor.sizes().slice(tensor.dim() - tail);
  lead.append(sizes.begin(), sizes.end());
  return lead;
}

// All but the last `tail` dimensions of the table run over its rows.
at::Tensor rows_of(const at::Tensor& table, std::int64_t tail, const ChunkedKernel::Rows& rows) {
  const std::int64_t rank = table.dim() - tail;
  if (rank == 1) {
    return rows.index.defined() ? table.index_select(0, rows.index)
                                : table.narrow(0, rows.begin, rows.count);
  }
  at::Tensor number = rows.index.defined() ? rows.index
                                           : at::arange(rows.begin, rows.begin + rows.count,
                                                        table.options().dtype(at::kLong));
  std::vector<at::indexing::TensorIndex> places(rank, 0);
  for (std::int64_t d = rank; d-- > 0;) {
    places[d] = number.remainder(table.size(d));
    number = number.div(table.size(d), "floor");
  }
  return table.index(places).contiguous();
}

// cuBLAS can add a product of 16-bit matrices to a float32 one. On a GPU that is too old for that,
// PyTorch refuses before it has written anything.
bool add_product_natively(at::Tensor& total, const at::Tensor& left, const at::Tensor& right) {
  static std::atomic<bool> refused = false;
  if (!total.is_cuda() || refused) return false;
  try {
    at::addmm_out(total, total, left, right, total.scalar_type(), 1, 1);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    refused = true;
    return false;
  }
  return true;
}

void add_product(at::Tensor& total, const at::Tensor& left, const at::Tensor& right) {
  const at::ScalarType wide = summing_type(left.scalar_type());
  if (wide == left.scalar_type()) {
    accumulate_product(total, left, right);
    return;
  }
  if (!total.defined())
    total = at::zeros({left.size(0), right.size(1)}, left.options().dtype(wide));
  if (add_product_natively(total, left, right)) return;
  const at::Tensor factor = total.is_cpu() ? right.to(wide) : right;
  const std::int64_t width = std::max({left.size(1), right.size(1), std::int64_t{1}});
  const std::int64_t step =
      std::max<std::int64_t>((total.is_cpu() ? 1 : 64) * kBlockElements / width, 1);
  for (std::int64_t at = 0; at < total.size(0); at += step) {
    const at::Tensor block = left.slice(0, at, at + step);
    if (total.is_cpu()) {
      total.slice(0, at, at + step).addmm_(block.to(wide), factor);
    } else {
      total.slice(0, at, at + step).add_(block.mm(factor));
    }
  }
}

}  // namespace

ChunkedKernel::Layout::Layout(const ChunkedNode& loop, const Graph& body, ValueId id)
    : axis(loop.row_axis(body.values[id])), rank(body.values[id].shape.size()) {
  if (axis == kNone) return;
  const Value& value = body.values[id];
  entries = loop.entries_per_row(value.shape[axis]);
  const bool is_packed = is_contiguous(value);
  is_block = entries > 1 || !is_packed || product(std::span(value.shape).first(axis)) != 1;
  if (is_packed) return;
  // With a single row, two dimensions would have the same stride.
  const std::vector<std::size_t> outwards =
      memory_order(value, complete_bindings(body, {{loop.symbol, 2}}));
  order.assign(outwards.rbegin(), outwards.rend());
}

at::Tensor ChunkedKernel::Layout::block_of(const at::Tensor& whole, const Rows& rows) const {
  return whole.narrow(axis, rows.begin * entries, rows.count * entries);
}

at::Tensor ChunkedKernel::Layout::empty(at::IntArrayRef sizes,
                                        const at::TensorOptions& options) const {
  if (order.size() != sizes.size()) return at::empty(sizes, options);
  return at::empty_permuted(sizes, order, options);
}

ChunkedKernel::ChunkedKernel(const Node& node, const std::shared_ptr<const DiskCache>& cache)
    : loop_(ChunkedNode::of(node)) {
  Graph body = node.body->graph;
  for (const Input& input : body.inputs) layouts_.emplace_back(loop_, body, input.value);
  // A weight's gradient is added to in place: no chunk makes a matrix of that size.
  std::vector<Output> outputs;
  for (std::size_t i = 0; i < body.outputs.size(); ++i) {
    Value value = body.values[body.outputs[i].value];
    const at::ScalarType summed = summing_type(options_of(value).dtype().toScalarType());
    value.dtype = loop_.results[i].dtype;
    Piece piece{.layout = {loop_, body, body.outputs[i].value},
                .options = options_of(value),
                .summed = summed};
    piece.product = piece.layout.axis == kNone && value.producer != kNone &&
                    body.nodes[value.producer].op == "aten.mm.default";
    if (piece.product) {
      for (const ValueId factor : operands(body.nodes[value.producer])) outputs.push_back({factor});
    } else {
      outputs.push_back(body.outputs[i]);
    }
    pieces_.push_back(piece);
  }
  body.outputs = std::move(outputs);
  remove_dead_nodes(body);
  body_ = std::make_unique<Subprogram>(std::move(body), cache, /*exact=*/false);
}

ChunkedKernel::~ChunkedKernel() = default;

void ChunkedKernel::list_fallbacks(std::vector<std::string>& reasons) const {
  std::ranges::move(body_->fallbacks(), std::back_inserter(reasons));
}

std::vector<at::Tensor> ChunkedKernel::tables(std::span<const c10::IValue> operands,
                                              const Bindings& symbols) const {
  const std::int64_t rows = loop_.rows.evaluate_integer(symbols);
  std::vector<at::Tensor> tables;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const at::Tensor& operand = operands[i].toTensor();
    const int axis = layouts_[i].axis;
    if (axis == kNone || layouts_[i].is_block) {
      tables.push_back(operand);
      continue;
    }
    const at::DimVector flat = with_tail({rows}, operand, layouts_[i].rank - axis - 1);
    const bool stays = operand.numel() > rows * kWidestCopied &&
                       !at::detail::computeStride(operand.sizes(), operand.strides(), flat);
    tables.push_back(stays ? operand : operand.reshape(flat));
  }
  return tables;
}

std::vector<c10::IValue> ChunkedKernel::run_chunk(const std::vector<at::Tensor>& tables,
                                                  const Rows& rows, Bindings symbols,
                                                  const at::Tensor& first) const {
  symbols[loop_.symbol] = rows.count;
  std::vector<c10::IValue> operands;
  operands.reserve(tables.size());
  for (std::size_t i = 0; i < tables.size(); ++i) {
    if (layouts_[i].axis == kNone) {
      operands.emplace_back(tables[i]);
      continue;
    }
    if (layouts_[i].is_block) {
      const at::Tensor block = layouts_[i].block_of(tables[i], rows);
      operands.emplace_back(layouts_[i].order.empty()
                                ? block.contiguous()
                                : layouts_[i].empty(block.sizes(), block.options()).copy_(block));
      continue;
    }
    const auto tail = static_cast<std::int64_t>(layouts_[i].rank) - layouts_[i].axis - 1;
    const at::Tensor chunk = i == 0 && first.defined() ? first : rows_of(tables[i], tail, rows);
    at::DimVector lead(layouts_[i].axis, 1);
    lead.push_back(rows.count);
    operands.emplace_back(chunk.view(with_tail(std::move(lead), chunk, chunk.dim() - 1)));
  }
  return body_->run(operands, symbols);
}

at::Tensor ChunkedKernel::empty_total(std::size_t i, const Bindings& symbols,
                                      bool skips_rows) const {
  const Piece& piece = pieces_[i];
  const at::DimVector sizes = evaluate_sizes(loop_.results[i].shape, symbols);
  if (piece.layout.axis == kNone) return at::zeros(sizes, piece.options.dtype(piece.summed));
  return skips_rows ? at::zeros(sizes, piece.options) : piece.layout.empty(sizes, piece.options);
}

// A GPU's allocator gives each request the smallest hole that fits. If the first chunk came first,
// its temporaries would take the holes that are meant for the results, and split the rest.
std::vector<at::Tensor> ChunkedKernel::first_totals(const Bindings& symbols, bool skips_rows,
                                                    const at::Tensor& first) const {
  std::vector<at::Tensor> totals(pieces_.size());
  if (first.defined()) totals.front() = first;
  for (const bool wants_results : {true, false}) {
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const Piece& piece = pieces_[i];
      const bool is_result = piece.layout.axis != kNone || piece.options.dtype() == piece.summed;
      if (piece.options.device().is_cuda() && is_result == wants_results && !totals[i].defined()) {
        totals[i] = empty_total(i, symbols, skips_rows);
      }
    }
  }
  return totals;
}

void ChunkedKernel::add(std::vector<c10::IValue> pieces, const Rows& rows, const Bindings& symbols,
                        std::vector<at::Tensor>& totals) const {
  totals.resize(pieces_.size());
  auto next = pieces.begin();
  for (std::size_t i = 0; i < pieces_.size(); ++i) {
    const at::Tensor piece = std::move(*next++).toTensor();
    at::Tensor& total = totals[i];
    if (pieces_[i].product) {
      add_product(total, piece, std::move(*next++).toTensor());
    } else if (pieces_[i].layout.axis == kNone) {
      total = total.defined() ? total.add_(piece) : piece.to(summing_type(piece.scalar_type()));
    } else if (pieces_[i].layout.is_block) {
      if (!total.defined()) total = empty_total(i, symbols, false);
      pieces_[i].layout.block_of(total, rows).copy_(piece);
    } else {
      if (!total.defined()) total = empty_total(i, symbols, rows.index.defined());
      const std::size_t tail = piece.dim() - pieces_[i].layout.axis - 1;
      const at::Tensor table =
          total.view(with_tail({loop_.rows.evaluate_integer(symbols)}, piece, tail));
      const at::Tensor chunk = piece.reshape(with_tail({rows.count}, piece, tail));
      if (!rows.index.defined()) {
        table.narrow(0, rows.begin, rows.count).copy_(chunk);
      } else if (rows.may_repeat) {
        table.index_add_(0, rows.index, chunk);
      } else {
        table.index_copy_(0, rows.index, chunk);
      }
    }
  }
}

void ChunkedKernel::finish(const Bindings& symbols, std::vector<at::Tensor>& totals) const {
  totals.resize(pieces_.size());
  for (std::size_t i = 0; i < pieces_.size(); ++i) {
    const at::TensorOptions& options = pieces_[i].options;
    totals[i] = totals[i].defined()
                    ? totals[i].to(options.dtype().toScalarType())
                    : at::zeros(evaluate_sizes(loop_.results[i].shape, symbols), options);
  }
}

void ChunkedKernel::run(std::span<const c10::IValue> operands, const Bindings& symbols,
                        const at::Tensor& out, std::vector<c10::IValue>& results) const {
  results.clear();
  if (loop_.mode != ChunkedNode::Mode::kRun) {
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const at::DimVector sizes = evaluate_sizes(loop_.results[i].shape, symbols);
      results.emplace_back(
          at::zeros({1}, pieces_[i].options).as_strided(sizes, at::DimVector(sizes.size(), 0)));
    }
    return;
  }

  const std::vector<at::Tensor> given = tables(operands, symbols);
  const auto trial = symbols.find(kTrialChunks);
  std::int64_t count = loop_.rows.evaluate_integer(symbols);
  at::Tensor index;
  if (loop_.mask != kNone) {
    const at::Tensor& mask = given[loop_.mask];
    index =
        (trial == symbols.end() ? mask : mask.logical_or(mask.logical_not())).nonzero().view(-1);
    const bool skips = std::exchange(count, index.numel()) > index.numel();
    if (!skips && trial == symbols.end()) index.reset();
  }
  if (trial != symbols.end()) {
    count = std::min(count, loop_.chunk_rows * std::get<std::int64_t>(trial->second));
  }

  // Each chunk has read its rows of `out` before it writes them.
  const bool overwrites = out.defined() && !index.defined() && pieces_[0].layout.axis != kNone;
  std::vector<at::Tensor> totals =
      first_totals(symbols, index.defined(), overwrites ? out : at::Tensor());
  bool has_overwritten = false;
  try {
    for (std::int64_t begin = 0; begin < count; begin += loop_.chunk_rows) {
      Rows rows{begin, std::min(loop_.chunk_rows, count - begin)};
      if (index.defined()) rows.index = index.narrow(0, begin, rows.count);
      std::vector<c10::IValue> pieces = run_chunk(given, rows, symbols);
      has_overwritten = overwrites;
      add(std::move(pieces), rows, symbols, totals);
    }
    finish(symbols, totals);
  } catch (const c10::OutOfMemoryError&) {
    // The caller would make room and try again, with an operand that is no longer what it was.
    if (!has_overwritten) throw;
    throw Error("the device ran out of memory in a loop that had begun to overwrite its operand");
  }
  results.assign(std::make_move_iterator(totals.begin()), std::make_move_iterator(totals.end()));
}

}  // namespace lowtide
