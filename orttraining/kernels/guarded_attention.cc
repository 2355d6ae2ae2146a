#include "orttraining/kernels/guarded_attention.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "core/actions/attention/attention_kernels.h"
#include "orttraining/executor/aten_kernel.h"

namespace lowtide {
namespace {

using at::Tensor;
using Hiding = AttentionFormula::Hiding;

// A fused kernel's backward computes the scores again in float32, and their rounding errors, which
// grow with their size, no longer cancel those of forward. Up to these sizes, PyTorch's CPU kernel
// was measured to keep the error bound. With 16 bits, eager's own rounding is far coarser.
constexpr double kMaxScore = 128, kMaxScoreOf16Bits = 4096;
constexpr double kMaxScoreOnGpu = 32;  // In float32. Those kernels have not been measured.
constexpr double kLargestHalf = 65504, kHalf = 0.5;

// Each is [batch, heads, length, width]. Keys and values may have fewer heads.
struct Operands {
  Tensor query, key, value;
  Tensor bias;      // Zero or minus infinity. If it is undefined, what is hidden is causal.
  Tensor gradient;  // Of the output. Undefined in forward.
  double scale = 1;
};

Tensor longest_rows(const Tensor& tensor) {
  return at::linalg_vector_norm(tensor, 2, -1).amax(-1).to(at::kDouble);
}

// No product of a query and a key exceeds the product of their lengths.
bool suits_kernel(const Operands& given, Hiding hiding) {
  const Tensor queries = longest_rows(given.query);
  const Tensor keys = longest_rows(given.key);
  const Tensor products = queries * (queries.sizes() == keys.sizes() ? keys : keys.max());
  // The second term is NaN unless all values are finite.
  const auto bound = (products.max() + (longest_rows(given.value).max() * 0)).item<double>();
  if (hiding == Hiding::kAddInKernel) return std::isfinite(bound);
  if (given.query.scalar_type() == at::kHalf && bound > kLargestHalf) return false;
  const double of_wide = given.query.is_cpu() ? kMaxScore : kMaxScoreOnGpu;
  return bound * given.scale <= (given.query.element_size() == 2 ? kMaxScoreOf16Bits : of_wide);
}

// Products, mask and softmax as separate ops, on as many heads or rows at a time as fit the node's
// workspace.
class Blockwise {
 public:
  Blockwise(const Operands& given, AttentionFormula formula)
      : given_(given),
        formula_(formula),
        wide_(at::toOpMathType(given.query.scalar_type())),
        narrow_(formula.hiding == Hiding::kAddInKernel ? wide_ : given.query.scalar_type()),
        sharing_(given.query.size(1) / given.key.size(1)) {
    const std::int64_t length = given.query.size(2);
    const auto per_key = static_cast<std::int64_t>(kFormulaWorkspaceShare * given.query.numel() *
                                                   given.query.element_size() /
                                                   (c10::elementSize(wide_) * given.key.size(2)));
    const std::int64_t fixed = kFormulaOperandCopies * (given.key.size(3) + given.value.size(3));
    rows_ = std::max<std::int64_t>((per_key - fixed) / kFormulaScoreCopies, kFewestFormulaRows);
    heads_ = std::max<std::int64_t>(per_key / (fixed + (kFormulaScoreCopies * length)), 1);
    if (sharing_ > 1) heads_ = 1;
  }

  // Overwrites the output, or in backward the gradients of the query, the key and the value.
  void run(const std::vector<c10::IValue>& results) const {
    const auto result = [&](int i) { return results[i].toTensor(); };
    if (given_.gradient.defined()) {
      result(1).zero_();
      result(2).zero_();
    }
    for (std::int64_t b = 0; b < given_.query.size(0); ++b) {
      for (std::int64_t h = 0; h < given_.query.size(1); h += heads_) {
        if (given_.gradient.defined()) {
          backward({b, h}, result(0), result(1), result(2));
        } else {
          forward({b, h}, result(0));
        }
      }
    }
  }

 private:
  struct Heads {
    std::int64_t batch, first;
  };

  [[nodiscard]] Tensor rows_of(const Tensor& tensor, Heads heads, std::int64_t row) const {
    return tensor[heads.batch]
        .slice(0, heads.first, heads.first + heads_)
        .slice(1, row, row + rows_);
  }

  [[nodiscard]] Tensor shared_by(const Tensor& tensor, Heads heads) const {
    const std::int64_t first = heads.first / sharing_;
    return tensor[heads.batch].slice(0, first, first + heads_);
  }

  [[nodiscard]] Tensor hidden(Heads heads, std::int64_t row, const Tensor& query) const {
    const std::int64_t keys = given_.key.size(2);
    if (formula_.hiding == Hiding::kNothing) return {};
    if (!given_.bias.defined()) {
      return at::ones({query.size(1), keys}, query.options().dtype(at::kBool)).triu_(row + 1);
    }
    const at::IntArrayRef sizes = given_.query.sizes();
    return rows_of(given_.bias.expand({sizes[0], sizes[1], sizes[2], keys}), heads, row).lt(0);
  }

  [[nodiscard]] Tensor probabilities(const Tensor& query, const Tensor& key,
                                     const Tensor& hidden) const {
    Tensor scores = query.bmm(key.mT()).mul_(given_.scale).to(wide_);
    if (formula_.hiding == Hiding::kFill) {
      // The rewrite has given a row that sees nothing a zero query, and hides nothing from it.
      if (given_.bias.defined()) {
        scores.masked_fill_(query.any(-1, true).logical_or_(hidden.any(-1, true)).logical_not_(),
                            0);
      }
      scores.masked_fill_(hidden, formula_.level);
    } else if (hidden.defined()) {
      scores = at::where(hidden, scores + formula_.level, scores);
    }
    return scores.softmax(-1);
  }

  void forward(Heads heads, const Tensor& output) const {
    const Tensor key = shared_by(given_.key, heads).to(narrow_);
    const Tensor value = shared_by(given_.value, heads).to(narrow_);
    for (std::int64_t row = 0; row < given_.query.size(2); row += rows_) {
      const Tensor query = rows_of(given_.query, heads, row).to(narrow_);
      const Tensor mixture = probabilities(query, key, hidden(heads, row, query)).to(narrow_);
      rows_of(output, heads, row).copy_(mixture.bmm(value));
    }
  }

  void backward(Heads heads, const Tensor& of_query, const Tensor& of_key,
                const Tensor& of_value) const {
    const Tensor key = shared_by(given_.key, heads).to(narrow_);
    const Tensor value = shared_by(given_.value, heads).to(narrow_);
    const Tensor key_sum = at::zeros(key.sizes(), key.options().dtype(wide_));
    const Tensor value_sum = at::zeros(value.sizes(), value.options().dtype(wide_));
    for (std::int64_t row = 0; row < given_.query.size(2); row += rows_) {
      const Tensor query = rows_of(given_.query, heads, row).to(narrow_);
      const Tensor gradient = rows_of(given_.gradient, heads, row).to(narrow_);
      const Tensor is_hidden = hidden(heads, row, query);
      const Tensor mixture = probabilities(query, key, is_hidden);
      value_sum.add_(mixture.to(narrow_).mT().bmm(gradient));
      Tensor of_scores =
          at::_softmax_backward_data(gradient.bmm(value.mT()).to(wide_), mixture, -1, wide_);
      if (formula_.hiding == Hiding::kFill) of_scores.masked_fill_(is_hidden, 0);
      of_scores = of_scores.mul_(given_.scale).to(narrow_);
      rows_of(of_query, heads, row).copy_(of_scores.bmm(key));
      key_sum.add_(of_scores.mT().bmm(query));
    }
    shared_by(of_key, heads).add_(key_sum);
    shared_by(of_value, heads).add_(value_sum);
  }

  const Operands& given_;
  AttentionFormula formula_;
  at::ScalarType wide_, narrow_;  // Of the softmax, and of the products.
  std::int64_t sharing_;          // Heads of queries for each head of keys.
  std::int64_t heads_ = 1, rows_ = 1;
};

// Among the operands. Only two of PyTorch's kernels are given one by a rewrite.
int bias_position(const Node& node, bool is_backward) {
  const bool is_cpu = node.op.find("for_cpu") != std::string::npos;
  if (!is_cpu && node.op.find("efficient") == std::string::npos) return kNone;
  const std::size_t on_cpu = is_backward ? 8 : 5;
  const std::size_t at = is_cpu ? on_cpu : 3 + static_cast<int>(is_backward);
  const auto is_tensor = [](const Argument& a) { return std::holds_alternative<ValueRef>(a.data); };
  if (at >= node.arguments.size() || !is_tensor(node.arguments[at])) return kNone;
  return static_cast<int>(std::ranges::count_if(std::span(node.arguments).first(at), is_tensor));
}

Node unscaled(Node node) {
  node.arguments.back() = Argument{Expr(1.0)};
  return node;
}

class GuardedAttention final : public Kernel {
 public:
  GuardedAttention(const Node& node, AttentionFormula formula)
      : fused_(node),
        unscaled_(unscaled(node)),
        formula_(formula),
        query_(static_cast<int>(node.op.find("_backward") != std::string::npos)),
        bias_(bias_position(node, query_ == 1)),
        location_(node.location) {
    if (const auto* scale = std::get_if<Expr>(&node.arguments.back().data)) scale_ = *scale;
  }

  void run(std::span<const c10::IValue> operands, const Bindings& symbols, const Tensor& out,
           std::vector<c10::IValue>& results) const override {
    const auto operand = [&](int i) { return i == kNone ? Tensor() : operands[i].toTensor(); };
    Operands given{operand(query_), operand(query_ + 1), operand(query_ + 2), operand(bias_),
                   operand(query_ == 1 ? 0 : kNone)};
    given.scale = scale_ ? as_double(scale_->evaluate(symbols))
                         : 1 / std::sqrt(static_cast<double>(given.query.size(3)));
    run_fused(given, operands, symbols, out, results);
    if (given.query.numel() == 0 || suits_kernel(given, formula_.hiding)) return;
    has_fallen_back_ = true;
    // A kernel leaves out the gradients that nothing needs.
    for (int i = 0; i < 3 * query_; ++i) {
      if (!results[i].isTensor() || !results[i].toTensor().defined()) {
        results[i] = operand(1 + i).new_empty(operand(1 + i).sizes());
      }
    }
    Blockwise(given, formula_).run(results);
  }

  void list_fallbacks(std::vector<std::string>& reasons) const override {
    if (!has_fallen_back_) return;
    reasons.push_back(
        concat("attention ran as separate ops, which is slower: its scores were too "
               "large for a fused kernel, or not finite (",
               location_, ')'));
  }

 private:
  // A kernel rounds its product with the scale differently in forward and backward, which breaks
  // the bound at scores of 20. So a scale that is no power of two goes into the query.
  void run_fused(const Operands& given, std::span<const c10::IValue> operands,
                 const Bindings& symbols, const Tensor& out,
                 std::vector<c10::IValue>& results) const {
    int exponent = 0;
    if (given.query.element_size() == 2 || formula_.hiding == Hiding::kAddInKernel ||
        std::frexp(given.scale, &exponent) == kHalf) {
      return fused_.run(operands, symbols, out, results);
    }
    std::vector<c10::IValue> scaled(operands.begin(), operands.end());
    scaled[query_] = given.query * given.scale;
    unscaled_.run(scaled, symbols, out, results);
    if (query_ == 1 && results[0].isTensor() && results[0].toTensor().defined()) {
      results[0].toTensor().mul_(given.scale);
    }
  }

  AtenKernel fused_, unscaled_;
  AttentionFormula formula_;
  int query_, bias_;  // Positions among the operands. In backward the gradient comes first.
  std::optional<Expr> scale_;
  std::string location_;
  mutable std::atomic<bool> has_fallen_back_ = false;
};

}  // namespace

std::unique_ptr<const Kernel> make_guarded_attention(const Node& node) {
  const std::optional<AttentionFormula> formula = AttentionFormula::parse(node.formula);
  if (!formula || !node.op.starts_with("aten._scaled_dot_product") || node.arguments.empty()) {
    throw GraphError("its formula is not one of attention");
  }
  return std::make_unique<GuardedAttention>(node, *formula);
}

}  // namespace lowtide
