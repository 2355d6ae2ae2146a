#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/ops/op_table.h"

// The dictionary between ATen's ops and the ONNX Runtime ops that cluster ids are made of.
namespace lowtide {

struct OpName {
  std::string name;
  OpClass kind = OpClass::kUnknown;
};

// `op` is a Node::op. One that the table lacks gets its own name in CamelCase.
OpName ort_name(std::string_view op);

// "gelu" for "aten.gelu.default" and for "aten.gelu_.default".
std::string_view base_name(std::string_view op);

// The names that mean something beyond the table.
namespace names {
inline constexpr std::string_view kAdd = "Add";
inline constexpr std::string_view kBiasGelu = "BiasGelu";
inline constexpr std::string_view kCast = "Cast";
inline constexpr std::string_view kFastGelu = "FastGelu";
inline constexpr std::string_view kGelu = "Gelu";
inline constexpr std::string_view kGemm = "Gemm";
// Parts that are no op: a GELU's input has a bias added; it is the tanh approximation.
inline constexpr std::string_view kBias = "(bias)";
inline constexpr std::string_view kApproximate = "(approximate)";
}  // namespace names

// The plain ops that an id stands for, in its order: fused names are taken apart, synonyms are
// unified, and ops that only change the layout are left out. The result may point into `id`.
std::vector<std::string_view> parts_of(std::string_view id);

// A tree of ops that ONNX Runtime has as one op. Arguments match in any order, and may be left out.
struct OpPattern {
  std::string_view name;
  std::vector<OpPattern> arguments;
};

struct Fusion {
  std::string_view name;
  OpPattern pattern;
};

std::span<const Fusion> fusions();

}  // namespace lowtide
