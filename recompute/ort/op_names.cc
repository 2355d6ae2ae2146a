#include "recompute/ort/op_names.h"

#include <algorithm>
#include <cctype>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "core/ops/op_traits.h"
#include "recompute/plans/plan_source.h"

namespace lowtide {
namespace {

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
  const std::string_view base = base_name(op);
  OpInfo info = op_info(op);
  // Stored plans name another library's op as they do ATen's of the same name.
  if (info.kind == OpClass::kUnknown && !op.starts_with("aten."))
    info = op_info(concat("aten.", base));
  return {info.ort_name.empty() ? camel_case(base) : std::string(info.ort_name), info.kind};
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
