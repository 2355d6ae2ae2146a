#include <cmath>
#include <numbers>

#include "core/fusion/op_call.h"

namespace lowtide::fusion {
namespace {

// Of the tanh form of GELU.
constexpr double kCubic = 0.044715;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

template <Fn kFn>
Array unary(const OpCall& call) {
  return map(kFn, {call[0]});
}

template <Fn kFn>
Array binary(const OpCall& call) {
  return map(kFn, {call[0], call[1]});
}

Array scaled(const Array& array, const Real& factor) {
  return factor.bits == Real(1).bits ? array : array * array.constant(factor);
}

Array sigmoid(const Array& x) {
  return 1 / (1 + map(Fn::kExp, {map(Fn::kNeg, {x})}));
}

Array zero_where(const Array& condition, const Array& otherwise) {
  return where(condition, condition.constant(0), otherwise);
}

Array quotient(const OpCall& call) {
  require(!call.has(2), "true division");
  return call[0] / call[1];
}

// PyTorch has the same special cases, which differ from pow() for -0 and -inf.
Array power_rule(const OpCall& call) {
  const Array x = call[0];
  if (call.is_tensor(1)) return map(Fn::kPow, {x, call[1]});
  const double exponent = call.number(1);
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return map(Fn::kSqrt, {x});
  if (exponent == -0.5) return 1 / map(Fn::kSqrt, {x});
  if (exponent == -1) return 1 / x;
  if (exponent == -2) return 1 / (x * x);
  return map(Fn::kPow, {x, call[1]});
}

Array clamp(const OpCall& call) {
  const Array raised = call.has(1) ? map(Fn::kMax, {call[0], call[1]}) : call[0];
  return call.has(2) ? map(Fn::kMin, {raised, call[2]}) : raised;
}

Array gelu_tanh(const Array& x) {
  return map(Fn::kTanh, {kSqrtTwoOverPi * (x + kCubic * (x * x * x))});
}

Array gelu_erf(const Array& x) {
  return map(Fn::kErf, {x * (std::numbers::sqrt2 / 2)});
}

Array gelu(const OpCall& call) {
  const Array x = call[0];
  return 0.5 * x * (1 + (call.text(1) == "tanh" ? gelu_tanh(x) : gelu_erf(x)));
}

Array gelu_backward(const OpCall& call) {
  const Array x = call[1];
  if (call.text(2) == "tanh") {
    const Array tanh = gelu_tanh(x);
    const Array inner_slope = kSqrtTwoOverPi * (1 + (3 * kCubic) * (x * x));
    return call[0] * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * inner_slope);
  }
  const Array density = map(Fn::kExp, {x * x * -0.5}) * (kSqrtTwoOverPi / 2);
  return call[0] * (0.5 * (1 + gelu_erf(x)) + x * density);
}

Array silu_backward(const OpCall& call) {
  const Array gate = sigmoid(call[1]);
  return call[0] * gate * (1 + call[1] * (1 - gate));
}

Array leaky(const Array& x, const Array& passed, const Array& slope) {
  return where(less(0, x), passed, passed * slope);
}

// Both sides in the tensor's type, so that a threshold falls where it does in PyTorch.
template <Fn kFn, bool kSwapped = false>
Array comparison_rule(const OpCall& call) {
  const Type type = call.type(0);
  require(is_floating(type) && (!call.is_tensor(1) || call.type(1) == type),
          "to comparison_rule reals of one type");
  const Array other = call.is_tensor(1) ? call[1] : call[1].rounded(type);
  return kSwapped ? map(kFn, {other, call[0]}) : map(kFn, {call[0], other});
}

Array truth(const OpCall& call, int at) {
  require(call.type(at) == Type::kBool, "truth values");
  return call[at];
}

// For a cast or a fill.
Array converted(const OpCall& call, int at) {
  const bool is_truth = call.is_tensor(at) && call.type(at) == Type::kBool;
  return call.result_type() != Type::kBool || is_truth ? call[at] : 1 - equal(call[at], 0);
}

}  // namespace

const std::unordered_map<std::string_view, ElementwiseRule>& arithmetic_rules() {
  using C = const OpCall&;
  static const std::unordered_map<std::string_view, ElementwiseRule> rules{
      {"add", [](C c) { return c[0] + scaled(c[1], c.number(2)); }},
      {"sub", [](C c) { return c[0] - scaled(c[1], c.number(2)); }},
      {"rsub", [](C c) { return c[1] - scaled(c[0], c.number(2)); }},
      {"mul", binary<Fn::kMul>},
      {"div", quotient},
      {"addcmul", [](C c) { return c[0] + scaled(c[1], c.number(3)) * c[2]; }},
      {"maximum", binary<Fn::kMax>},
      {"minimum", binary<Fn::kMin>},
      {"clamp_min", binary<Fn::kMax>},
      {"clamp_max", binary<Fn::kMin>},
      {"clamp", clamp},
      {"hardtanh", clamp},
      {"pow", power_rule},
      {"neg", unary<Fn::kNeg>},
      {"abs", unary<Fn::kAbs>},
      {"exp", unary<Fn::kExp>},
      {"log", unary<Fn::kLog>},
      {"log1p", unary<Fn::kLog1p>},
      {"sqrt", unary<Fn::kSqrt>},
      {"sin", unary<Fn::kSin>},
      {"cos", unary<Fn::kCos>},
      {"tanh", unary<Fn::kTanh>},
      {"rsqrt", [](C c) { return 1 / map(Fn::kSqrt, {c[0]}); }},
      {"reciprocal", [](C c) { return 1 / c[0]; }},
      {"sigmoid", [](C c) { return sigmoid(c[0]); }},
      {"silu", [](C c) { return c[0] / (1 + map(Fn::kExp, {map(Fn::kNeg, {c[0]})})); }},
      {"gelu", gelu},
      {"relu", [](C c) { return map(Fn::kMax, {c[0], c.constant(0)}); }},
      {"leaky_relu", [](C c) { return leaky(c[0], c[0], c[1]); }},
      {"tanh_backward", [](C c) { return c[0] * (1 - c[1] * c[1]); }},
      {"sigmoid_backward", [](C c) { return c[0] * (1 - c[1]) * c[1]; }},
      {"silu_backward", silu_backward},
      {"gelu_backward", gelu_backward},
      {"threshold_backward", [](C c) { return zero_where(less_equal(c[1], c[2]), c[0]); }},
      {"native_dropout_backward", [](C c) { return c[0] * c[1] * c[2]; }},
  };
  return rules;
}

const std::unordered_map<std::string_view, ElementwiseRule>& selection_rules() {
  using C = const OpCall&;
  static const std::unordered_map<std::string_view, ElementwiseRule> rules{
      {"eq", comparison_rule<Fn::kEqual>},
      {"ne", [](C c) { return 1 - comparison_rule<Fn::kEqual>(c); }},
      {"lt", comparison_rule<Fn::kLess>},
      {"le", comparison_rule<Fn::kLessEqual>},
      {"gt", comparison_rule<Fn::kLess, true>},
      {"ge", comparison_rule<Fn::kLessEqual, true>},
      {"logical_not", [](C c) { return 1 - truth(c, 0); }},
      {"bitwise_not", [](C c) { return 1 - truth(c, 0); }},
      {"logical_and", [](C c) { return truth(c, 0) * truth(c, 1); }},
      {"bitwise_and", [](C c) { return truth(c, 0) * truth(c, 1); }},
      {"logical_or", [](C c) { return map(Fn::kMax, {truth(c, 0), truth(c, 1)}); }},
      {"bitwise_or", [](C c) { return map(Fn::kMax, {truth(c, 0), truth(c, 1)}); }},
      {"where", [](C c) { return where(truth(c, 0), c[1], c[2]); }},
      {"masked_fill", [](C c) { return where(truth(c, 1), converted(c, 2), c[0]); }},
      {"clone", [](C c) { return c[0]; }},
      {"_to_copy", [](C c) { return converted(c, 0); }},
      {"scalar_tensor", [](C c) { return converted(c, 0); }},
      {"full", [](C c) { return converted(c, 1); }},
      {"zeros", [](C c) { return c.constant(0); }},
      {"ones", [](C c) { return c.constant(1); }},
  };
  return rules;
}

}  // namespace lowtide::fusion
