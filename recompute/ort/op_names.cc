#include "recompute/ort/op_names.h"

#include <algorithm>
#include <cctype>
#include <unordered_map>
#include <utility>

#include "core/ops/op_traits.h"
#include "flash_attn/recompute_rules.h"
#include "recompute/plans/plan_source.h"

namespace lowtide {
namespace {

struct Entry {
  std::string_view name;
  OpClass kind;
  std::string_view aten;  // Base names, separated by spaces.
};

using enum OpClass;

// The two names differ only in case, as "leaky_relu" and "LeakyRelu" do.
constexpr std::string_view kSameName;

constexpr Entry kEntries[] = {
    {kSameName, kLight,
     "abs add bitwise_and bitwise_not bitwise_or cos div elu erf exp hardsigmoid hardswish "
     "leaky_relu log mish mul neg pow reciprocal relu rsqrt sigmoid sin softplus sqrt tanh"},
    {"AveragePool", kLight, "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d"},
    {"BatchNormalization", kLight,
     "native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_no_update "
     "_batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit_no_training"},
    {"Bernoulli", kLight, "bernoulli"},
    {"Cast", kLight, "_to_copy"},
    {"Clip", kLight, "clamp clamp_max clamp_min hardtanh"},
    {"Concat", kLight, "cat stack"},
    {"ConstantOfShape", kLight,
     "fill full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zero zeros "
     "zeros_like"},
    {"Conv", kHeavy, "convolution _convolution cudnn_convolution mkldnn_convolution"},
    {"CumSum", kLight, "cumsum"},
    {"Dropout", kLight, "native_dropout _fused_dropout"},
    {"Empty", kAllocation, "empty empty_like empty_strided new_empty new_empty_strided"},
    {"Equal", kLight, "eq"},
    {"Gather", kLight, "embedding gather index index_select"},
    {"Gelu", kLight, "gelu"},
    {"Gemm", kHeavy, "addmm addmv baddbmm"},
    {"Greater", kLight, "gt"},
    {"GreaterOrEqual", kLight, "ge"},
    {"GroupNormalization", kLight, "native_group_norm"},
    {"LayerNormalization", kLight, "native_layer_norm"},
    {"Less", kLight, "lt"},
    {"LessOrEqual", kLight, "le"},
    {"LogSoftmax", kLight, "_log_softmax"},
    {"MatMul", kHeavy, "bmm dot mm mv _grouped_mm _scaled_mm"},
    {"MaxPool", kLight, "max_pool2d_with_indices max_pool3d_with_indices"},
    {"NegativeLogLikelihoodLoss", kUnknown, "nll_loss_forward nll_loss2d_forward"},
    {"NonZero", kUnknown, "nonzero"},
    {"Pad", kLight, "constant_pad_nd reflection_pad2d replication_pad2d"},
    {"PythonOp", kHeavy, "python"},
    {"QuickGelu", kLight, "silu"},
    {"Range", kLight, "arange"},
    {"ReduceMean", kLight, "mean"},
    {"ReduceSum", kLight, "sum"},
    {"Reshape", kLight, "clone _reshape_copy"},
    {"SimplifiedLayerNormalization", kLight, "_fused_rms_norm"},
    {"Softmax", kLight, "_safe_softmax _softmax"},
    {"Sub", kLight, "rsub sub"},
    {"Tile", kLight, "repeat"},
    {"Trilu", kLight, "tril triu"},
    {"Where", kLight, "masked_fill where"},
};

// Any other name stands for itself.
const std::unordered_map<std::string_view, std::vector<std::string_view>>& meanings() {
  static const std::unordered_map<std::string_view, std::vector<std::string_view>> table = {
      {"BiasDropout", {"Add", "Dropout"}},
      {"BiasGelu", {names::kBias, "Gelu"}},
      {"BiasSoftmax", {"Add", "Softmax"}},
      {"BiasSoftmaxDropout", {"Add", "Softmax", "Dropout"}},
      {"BitmaskBiasDropout", {"Add", "Dropout"}},
      {"BitmaskDropout", {"Dropout"}},
      {"ConcatTraining", {"Concat"}},
      {"Einsum", {"MatMul"}},
      {"FastGelu", {names::kApproximate, "Gelu"}},
      {"FusedMatMul", {"MatMul"}},
      {"Gemm", {"MatMul"}},
      {"MemcpyFromHost", {"Cast"}},
      {"SkipLayerNormalization", {"Add", "LayerNormalization"}},
      {"SkipSimplifiedLayerNormalization", {"Add", "SimplifiedLayerNormalization"}},
      // Views in PyTorch.
      {"Expand", {}},
      {"Flatten", {}},
      {"Identity", {}},
      {"Reshape", {}},
      {"Slice", {}},
      {"Split", {}},
      {"Squeeze", {}},
      {"Transpose", {}},
      {"Unsqueeze", {}},
  };
  return table;
}

std::string camel_case(std::string_view snake_case) {
  std::string name;
  bool starts_word = true;
  for (const unsigned char c : snake_case) {
    const bool in_word = std::isalnum(c) != 0;
    if (in_word) name.push_back(static_cast<char>(starts_word ? std::toupper(c) : c));
    starts_word = !in_word;
  }
  return name;
}

template <typename... Arguments>
OpPattern op(std::string_view name, Arguments... arguments) {
  return {name, {std::move(arguments)...}};
}

std::vector<Fusion> make_fusions() {
  // 0.5 * x * (1 + gate)
  const auto gelu = [](const OpPattern& gate) { return op("Mul", op("Mul"), op("Add", gate)); };
  // x * rsqrt(mean(x ** 2) + eps)
  const OpPattern unit_rms = op("Mul", op("Rsqrt", op("Add", op("ReduceMean", op("Pow")))));
  return {
      // What dropout runs on a CPU.
      {"Dropout", op("Mul", op("Div", op("Bernoulli")))},
      {"FastGelu", gelu(op("Tanh", op("Mul", op("Add", op("Mul", op("Pow"))))))},
      {"FastGelu", gelu(op("Tanh", op("Mul", op("Mul"), op("Add", op("Mul", op("Mul"))))))},
      {"Gelu", gelu(op("Erf", op("Div")))},
      {"Gelu", gelu(op("Erf", op("Mul")))},
      {"QuickGelu", op("Mul", op("Sigmoid", op("Mul")))},
      {"SimplifiedLayerNormalization", op("Mul", unit_rms)},
      {"SimplifiedLayerNormalization", op("Mul", op("Cast", unit_rms))},
  };
}

}  // namespace

std::string_view base_name(std::string_view op) {
  op = without_overload(op);
  op.remove_prefix(op.find('.') + 1);
  if (op.ends_with('_') && !op.ends_with("__")) op.remove_suffix(1);
  return op;
}

OpName ort_name(std::string_view op) {
  static const auto by_aten = [] {
    std::unordered_map<std::string_view, const Entry*> entries;
    for (const Entry& entry : kEntries) {
      for (std::string_view aten : split(entry.aten, " ")) entries.emplace(aten, &entry);
    }
    return entries;
  }();
  // ONNX Runtime only ever saw flash attention as a PythonOp.
  if (is_attention_kernel(op)) return {"PythonOp", kHeavy};
  const auto found = by_aten.find(base_name(op));
  if (found == by_aten.end()) return {camel_case(base_name(op)), kUnknown};
  const auto& [name, kind, aten] = *found->second;
  return {name == kSameName ? camel_case(found->first) : std::string(name), kind};
}

std::vector<std::string_view> parts_of(std::string_view id) {
  std::vector<std::string_view> parts;
  for (std::string_view name : split(id, "+")) {
    if (const auto found = meanings().find(name); found != meanings().end()) {
      parts.insert(parts.end(), found->second.begin(), found->second.end());
    } else if (!name.empty()) {
      parts.push_back(name);
    }
  }
  return parts;
}

std::span<const Fusion> fusions() {
  static const std::vector<Fusion> table = make_fusions();
  return table;
}

}  // namespace lowtide
