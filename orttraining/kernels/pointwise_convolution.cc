#include "orttraining/kernels/pointwise_convolution.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <optional>

#include "orttraining/executor/aten_kernel.h"
#include "orttraining/kernels/cpu_product.h"

namespace lowtide {
namespace {

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

// One row for each pixel.
at::Tensor rows_of(const at::Tensor& pictures) {
  return pictures.permute({0, 2, 3, 1}).flatten(0, 2);
}

at::Tensor pictures_of(const at::Tensor& rows, const at::Tensor& like) {
  return rows.view({like.size(0), like.size(2), like.size(3), rows.size(1)}).permute({0, 3, 1, 2});
}

class PointwiseConvolution final : public Kernel {
 public:
  // `wanted` is the mask of a backward's three gradients, and nothing for forward.
  PointwiseConvolution(const Node& node, std::int64_t stride,
                       std::optional<std::array<bool, 3>> wanted)
      : otherwise_(node), stride_(stride), wanted_(wanted) {}

  void run(std::span<const c10::IValue> operands, const Bindings& symbols, const at::Tensor& out,
           std::vector<c10::IValue>& results) const override {
    const at::Tensor& input = operands[wanted_ ? 1 : 0].toTensor();
    const at::Tensor weight = operands[wanted_ ? 2 : 1].toTensor().flatten(1);
    const at::Tensor read = sampled(input);
    if (input.suggest_memory_format() != kChannelsLast ||
        !is_large_product(read.numel() / std::max<std::int64_t>(weight.size(1), 1), weight.size(0),
                          weight.size(1))) {
      otherwise_.run(operands, symbols, out, results);
    } else if (wanted_) {
      results = gradients(*wanted_, rows_of(operands[0].toTensor()), input, weight);
    } else {
      const at::Tensor bias = operands.size() == 3 ? operands[2].toTensor() : at::Tensor();
      results.assign(1, pictures_of(product_from(bias, rows_of(read), weight.t()), read));
    }
  }

 private:
  [[nodiscard]] at::Tensor sampled(const at::Tensor& pictures) const {
    return pictures.slice(2, 0, {}, stride_).slice(3, 0, {}, stride_);
  }

  [[nodiscard]] std::vector<c10::IValue> gradients(const std::array<bool, 3>& wanted,
                                                   const at::Tensor& slope, const at::Tensor& input,
                                                   const at::Tensor& weight) const {
    std::vector<c10::IValue> results(3, at::Tensor());
    const at::Tensor read = sampled(input);
    if (wanted[1]) {
      const at::Tensor matrix = product_from({}, slope.t(), rows_of(read));
      results[1] = matrix.view({weight.size(0), 1, 1, weight.size(1)}).permute({0, 3, 1, 2});
    }
    if (wanted[2]) results[2] = slope.sum(0);
    if (!wanted[0]) return results;
    const at::Tensor dense = pictures_of(product_from({}, slope, weight), read);
    results[0] = dense;
    if (stride_ > 1) {
      results[0] = at::empty(input.sizes(), input.options(), kChannelsLast).zero_();
      sampled(results[0].toTensor()).copy_(dense);
    }
    return results;
  }

  AtenKernel otherwise_;
  std::int64_t stride_;
  std::optional<std::array<bool, 3>> wanted_;
};

// Whether it is that number, or a list of nothing else.
bool is_all(const Argument& argument, std::int64_t number) {
  if (const auto* list = std::get_if<Argument::List>(&argument.data)) {
    return std::ranges::all_of(*list, [&](const Argument& item) { return is_all(item, number); });
  }
  const auto* expr = std::get_if<Expr>(&argument.data);
  return expr != nullptr && *expr == number;
}

bool is_true(const Argument& argument) {
  const auto* truth = std::get_if<bool>(&argument.data);
  return truth == nullptr || *truth;
}

}  // namespace

std::unique_ptr<const Kernel> make_pointwise_convolution(const Graph& graph, const Node& node) {
  const bool is_backward = node.op == "aten.convolution_backward.default";
  if (!is_backward && node.op != "aten.convolution.default") return nullptr;
  if (node.arguments.size() != (is_backward ? 11U : 9U)) return nullptr;
  // From the input on, the two have the same arguments.
  const auto given = std::span(node.arguments).subspan(is_backward ? 1 : 0);
  enum : std::uint8_t { kWeight = 1, kStride = 3, kPadding, kTransposed = 6, kGroups = 8, kMask };
  const std::vector<ValueId> read = operands(node);
  if (read.size() < (is_backward ? 3U : 2U) || read.size() > 3) return nullptr;
  const Value& weight = graph.values[read[kWeight + (is_backward ? 1 : 0)]];
  const std::int64_t stride = is_all(given[kStride], 2) ? 2 : 1;
  if (!has_own_products(weight) || weight.shape.size() != 4 || weight.shape[2] != 1 ||
      weight.shape[3] != 1 || !is_all(given[kStride], stride) || !is_all(given[kPadding], 0) ||
      is_true(given[kTransposed]) || !is_all(given[kGroups], 1)) {
    return nullptr;
  }
  if (!is_backward) return std::make_unique<PointwiseConvolution>(node, stride, std::nullopt);
  const auto* mask = std::get_if<Argument::List>(&given[kMask].data);
  if (mask == nullptr || mask->size() != 3) return nullptr;
  return std::make_unique<PointwiseConvolution>(
      node, stride, std::array{is_true((*mask)[0]), is_true((*mask)[1]), is_true((*mask)[2])});
}

}  // namespace lowtide
