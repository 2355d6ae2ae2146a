#include "core/ops/op_traits.h"

#include <algorithm>
#include <array>
#include <unordered_map>

namespace lowtide {

std::string_view without_overload(std::string_view op) {
  return op.substr(0, op.find('.', op.find('.') + 1));
}

bool is_discrete_choice(std::string_view op) {
  static constexpr auto kChoices = std::to_array<std::string_view>(
      {"aten.topk", "aten.sort", "aten.argsort", "aten.argmax", "aten.argmin", "aten.kthvalue",
       "aten.median", "aten.nanmedian", "aten.mode", "aten.multinomial", "aten.bucketize",
       "aten.searchsorted", "aten.histc", "aten.bincount"});
  return op == "aten.max.dim" || op == "aten.min.dim" ||
         std::ranges::find(kChoices, without_overload(op)) != kChoices.end();
}

bool is_collective(std::string_view op) {
  return op.starts_with("c10d") || op.starts_with("_c10d_functional") ||
         op.starts_with("_dtensor.") || op.starts_with("symm_mem.");
}

std::string_view overwriting_overload(std::string_view op) {
  // Listed by hand: other `out` overloads compute into a temporary, or in several passes.
  static const std::unordered_map<std::string_view, std::string_view> overloads{
      {"aten.add.Tensor", "aten.add.out"},
      {"aten.add.Scalar", "aten.add.out"},
      {"aten.sub.Tensor", "aten.sub.out"},
      {"aten.sub.Scalar", "aten.sub.out"},
      {"aten.mul.Tensor", "aten.mul.out"},
      {"aten.mul.Scalar", "aten.mul.out"},
      {"aten.div.Tensor", "aten.div.out"},
      {"aten.div.Scalar", "aten.div.out"},
      {"aten.pow.Tensor_Scalar", "aten.pow.Tensor_Scalar_out"},
      {"aten.where.self", "aten.where.self_out"},
      {"aten.neg.default", "aten.neg.out"},
      {"aten.exp.default", "aten.exp.out"},
      {"aten.log.default", "aten.log.out"},
      {"aten.sqrt.default", "aten.sqrt.out"},
      {"aten.rsqrt.default", "aten.rsqrt.out"},
      {"aten.erf.default", "aten.erf.out"},
      {"aten.tanh.default", "aten.tanh.out"},
      {"aten.sigmoid.default", "aten.sigmoid.out"},
      {"aten.silu.default", "aten.silu.out"},
      {"aten.gelu.default", "aten.gelu.out"},
      {"aten.tanh_backward.default", "aten.tanh_backward.grad_input"},
      {"aten.sigmoid_backward.default", "aten.sigmoid_backward.grad_input"},
      {"aten.silu_backward.default", "aten.silu_backward.grad_input"},
      {"aten.gelu_backward.default", "aten.gelu_backward.grad_input"},
      {"aten.threshold_backward.default", "aten.threshold_backward.grad_input"},
      // These read a whole row before they write any of it.
      {"aten._softmax.default", "aten._softmax.out"},
      {"aten._log_softmax.default", "aten._log_softmax.out"},
      {"aten._softmax_backward_data.default", "aten._softmax_backward_data.out"},
      {"aten._log_softmax_backward_data.default", "aten._log_softmax_backward_data.out"},
  };
  const auto found = overloads.find(op);
  return found == overloads.end() ? std::string_view() : found->second;
}

bool accepts_zero_indices(std::string_view op) {
  static constexpr auto kPrefixes = std::to_array<std::string_view>(
      {"aten.embedding.", "aten.embedding_dense_backward.", "aten.nll_loss", "aten.gather.",
       "aten.scatter", "aten.index", "aten._unsafe_index", "aten.max_pool",
       "aten.adaptive_max_pool", "aten._scaled_dot_product", "aten.cudnn_batch_norm",
       "aten._to_copy.", "aten.cumsum.", "aten.sum.", "aten.sort.", "aten.mul.", "aten.add.",
       "lowtide.chunked"});
  return std::ranges::any_of(kPrefixes, [&](auto prefix) { return op.starts_with(prefix); });
}

bool accepts_any_strides(std::string_view op) {
  static constexpr auto kOthers =
      std::to_array<std::string_view>({"aten.t",
                                       "aten.transpose",
                                       "aten.permute",
                                       "aten.slice",
                                       "aten.select",
                                       "aten.expand",
                                       "aten.squeeze",
                                       "aten.unsqueeze",
                                       "aten.sum",
                                       "aten.mm",
                                       "aten.bmm",
                                       "aten.clone",
                                       "aten._to_copy",
                                       "aten.cat",
                                       "aten.flip",
                                       "aten.cumsum",
                                       "aten.masked_fill",
                                       "aten.elu_backward",
                                       "aten.leaky_relu_backward",
                                       "aten.rrelu_with_noise_backward",
                                       "aten.convolution_backward",
                                       "aten.native_batch_norm",
                                       "aten.addmm",
                                       "aten.sin",
                                       "aten.cos",
                                       "aten.sort",
                                       "lowtide.fused",
                                       "lowtide.python",
                                       "aten.native_batch_norm_backward",
                                       "aten.native_layer_norm_backward",
                                       "lowtide.python_backward"});
  return !overwriting_overload(op).empty() ||
         std::ranges::find(kOthers, without_overload(op)) != kOthers.end();
}

bool chooses_algorithm_by_size(std::string_view op) {
  static constexpr auto kWords = std::to_array<std::string_view>(
      {"conv", "attention", "rnn", "fft", "sort", "topk", "embedding", "index", "chunked"});
  return std::ranges::any_of(kWords, [&](auto word) { return op.find(word) != op.npos; });
}

}  // namespace lowtide
