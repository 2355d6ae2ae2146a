#include "core/fusion/cuda_text.h"

#include <bit>
#include <utility>

namespace lowtide::fusion {
namespace {

using Kind = Instruction::Kind;

// Positions below this leave room to step past them in an int.
constexpr std::int64_t kNarrowLimit = std::int64_t{1} << 30;

// With $0, $1 and $2 for the arguments.
std::string_view pattern_of(Fn fn) {
  // clang-format off
  switch (fn) {
    case Fn::kNeg: return "-$0";
    case Fn::kAbs: return "fabs($0)";
    case Fn::kExp: return "exp($0)";
    case Fn::kLog: return "log($0)";
    case Fn::kLog1p: return "log1p($0)";
    case Fn::kSqrt: return "sqrt($0)";
    case Fn::kSin: return "sin($0)";
    case Fn::kCos: return "cos($0)";
    case Fn::kTanh: return "tanh($0)";
    case Fn::kErf: return "erf($0)";
    case Fn::kToHalf: return "rounded<Half>($0)";
    case Fn::kToBFloat16: return "rounded<BFloat16>($0)";
    case Fn::kToFloat: return "rounded<float>($0)";
    case Fn::kRequire: return "required($0)";
    case Fn::kAdd: return "$0 + $1";
    case Fn::kSub: return "$0 - $1";
    case Fn::kMul: return "$0 * $1";
    case Fn::kDiv: return "$0 / $1";
    case Fn::kMax: return "greatest($0, $1)";
    case Fn::kMin: return "least($0, $1)";
    case Fn::kPow: return "pow($0, $1)";
    case Fn::kEqual: return "(T)($0 == $1)";
    case Fn::kLess: return "(T)($0 < $1)";
    case Fn::kLessEqual: return "(T)($0 <= $1)";
    case Fn::kWhere: break;
  }
  // clang-format on
  return "$0 != 0 ? $1 : $2";
}

}  // namespace

const char* cuda_type(Type type) {
  static constexpr std::array kNames{"unsigned char", "int",   "long long", "Half",
                                     "BFloat16",      "float", "double"};
  return kNames[static_cast<std::size_t>(type)];
}

std::string CudaText::word(CudaLaunch::Word value) {
  words_.push_back(value);
  return concat("w.at[", words_.size() - 1, ']');
}

std::string CudaText::integer(Size value) {
  reach_ = larger(reach_, value);
  return "(I)" + word({.value = value});
}

void CudaText::split(const Loop& loop, const std::string& flat, std::int64_t first,
                     std::int64_t end) {
  std::string rest = concat('(', flat, ')');
  for (std::int64_t a = end; a-- > first;) {
    if (a == first) return line("const I i", a, " = ", rest, ';');
    const std::string extent = integer(loop.extents[a]);
    line("const I q", a, " = ", rest, " / ", extent, ';');
    line("const I i", a, " = ", rest, " - q", a, " * ", extent, ';');
    rest = concat('q', a);
  }
}

// Without the access's offset.
std::string CudaText::position(const Loop& loop, const Access& access) {
  std::string text = "0";
  Size highest = 0;
  for (std::size_t a = 0; a < access.strides.size(); ++a) {
    const Size stride = access.strides[a];
    if (stride != 0) text += concat(" + i", a, stride == 1 ? "" : " * " + integer(stride));
    highest += stride * loop.extents[a];
  }
  reach_ = larger(reach_, highest);
  return text;
}

std::string CudaText::address(const Loop& loop, const Access& access) {
  const Type type = program_.buffers[access.buffer];
  const std::string base = word({access.buffer, access.offset * width(type)});
  return concat("((", cuda_type(type), "*)", base, " + (", position(loop, access), "))");
}

std::string CudaText::constant(const Real& number) {
  if (program_.arithmetic == Type::kDouble) {
    return concat("__longlong_as_double(", word({.value = number.bits}), ')');
  }
  const auto narrowed = [](std::int64_t bits, std::int64_t) -> std::int64_t {
    return std::bit_cast<std::uint32_t>(static_cast<float>(std::bit_cast<double>(bits)));
  };
  return concat("__uint_as_float((unsigned)", word({.value = Size::apply(narrowed, number.bits)}),
                ')');
}

std::string CudaText::expression(const Loop& loop, int i, const std::string& lane) {
  const Instruction& instruction = loop.instructions[i];
  if (instruction.kind == Kind::kConstant) return constant(instruction.value);
  if (instruction.kind == Kind::kMap) {
    std::string text(pattern_of(instruction.fn));
    for (std::size_t at = text.find('$'); at != std::string::npos; at = text.find('$')) {
      const int argument = instruction.arguments.at(text[at + 1] - '0');
      const bool is_array = !lane.empty() && loop.instructions[argument].by_column;
      text.replace(at, 2, concat('v', argument, is_array ? "[j]" : ""));
    }
    return text;
  }
  const Access& access = instruction.access;
  const std::string step = !lane.empty() && access.strides.back() != 0
                               ? concat(lane, " * ", integer(access.strides.back()))
                               : "0";
  if (instruction.kind == Kind::kLoad) {
    return concat("widen(", address(loop, access), '[', step, "])");
  }
  const std::string offset = integer(access.offset);
  return concat("(T)(", offset, " + ", position(loop, access), " + ", step, ')');
}

void CudaText::finish(const std::string& constants, CudaLaunch& launch) && {
  if (words_.size() > 500) throw Unfusable("a kernel's parameters would pass 4 KiB");
  launch.source = concat("typedef ", cuda_type(program_.arithmetic), " T;\ntypedef ",
                         reach_ < kNarrowLimit ? "int" : "long long", " I;\n", constants,
                         cuda_prelude(), "struct Words { long long at[", words_.size(), "]; };\n",
                         "extern \"C\" __global__ void __launch_bounds__(TX * TY) ",
                         kCudaKernelName, "(const Words w) {\n", body_.str(), "}\n");
  launch.words = std::move(words_);
}

}  // namespace lowtide::fusion
