#include "core/fusion/cuda_kernel.h"

#include <algorithm>
#include <bit>
#include <sstream>
#include <utility>

namespace lowtide::fusion {
namespace {

using Kind = Instruction::Kind;

// Positions below this leave room to step past them in an int.
constexpr std::int64_t kNarrowLimit = std::int64_t{1} << 30;

const char* type_name(Type type) {
  static constexpr std::array kNames{"unsigned char", "int",   "long long", "Half",
                                     "BFloat16",      "float", "double"};
  return kNames[static_cast<std::size_t>(type)];
}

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

// A thread past the last row or column works on that one again, and stores nothing. So all threads
// of a block reach each barrier.
class KernelWriter {
 public:
  KernelWriter(const LoopProgram& program, const Loop& loop, const CudaGeometry& geometry,
               const std::vector<bool>& misaligned)
      : program_(program),
        loop_(loop),
        code_(loop.instructions),
        geometry_(geometry),
        misaligned_(misaligned),
        sweeps_(plan_sweeps(loop, geometry.resident)),
        sums_(loop.stores_of(Store::Kind::kColumnSum)) {}

  CudaLaunch write() {
    line("const I rows = ", integer(loop_.rows()), ", columns = ", integer(loop_.columns()), ';');
    for (const int i : sweeps_.uniform) compute(i);
    if (geometry_.resident) {
      line("const I own = ((I)blockIdx.x * TX + threadIdx.x) * V;");
      line("const bool has_column = own < columns;");
      split("has_column ? own : columns - V", loop_.row_axes, std::ssize(loop_.extents));
      for (const int i : sweeps_.hoisted) compute(i);
      for (const int s : sums_) line("T s", s, "[V] = {};");
    }
    line("for (I first = (I)blockIdx.y * TY; first < rows; first += (I)gridDim.y * TY) {");
    write_row();
    line("}");
    if (geometry_.resident) write_sums();
    return {concat("typedef ", type_name(program_.arithmetic), " T;\ntypedef ",
                   reach_ < kNarrowLimit ? "int" : "long long", " I;\nconst int V = ",
                   geometry_.lanes, ", TX = ", geometry_.block[0], ", TY = ", geometry_.block[1],
                   ';', cuda_prelude(), "struct Words { long long at[", words_.size(), "]; };\n",
                   "extern \"C\" __global__ void __launch_bounds__(TX * TY) ", kCudaKernelName,
                   "(const Words w) {\n", body_.str(), "}\n"),
            std::move(words_), geometry_.grid, geometry_.block};
  }

 private:
  template <typename... Parts>
  void line(const Parts&... parts) {
    ((body_ << "  ") << ... << parts) << '\n';
  }

  std::string word(CudaLaunch::Word value) {
    words_.push_back(value);
    return concat("w.at[", words_.size() - 1, ']');
  }

  std::string integer(Size value) {
    reach_ = larger(reach_, value);
    return "(I)" + word({.value = value});
  }

  // Declares the position along each of those axes.
  void split(const std::string& flat, std::int64_t first, std::int64_t end) {
    std::string rest = concat('(', flat, ')');
    for (std::int64_t a = end; a-- > first;) {
      if (a == first) return line("const I i", a, " = ", rest, ';');
      const std::string extent = integer(loop_.extents[a]);
      line("const I q", a, " = ", rest, " / ", extent, ';');
      line("const I i", a, " = ", rest, " - q", a, " * ", extent, ';');
      rest = concat('q', a);
    }
  }

  // Of the thread's first lane, without the access's offset.
  std::string position(const Access& access) {
    std::string text = "0";
    Size highest = 0;
    for (std::size_t a = 0; a < access.strides.size(); ++a) {
      const Size stride = access.strides[a];
      if (stride != 0) text += concat(" + i", a, stride == 1 ? "" : " * " + integer(stride));
      highest += stride * loop_.extents[a];
    }
    reach_ = larger(reach_, highest);
    return text;
  }

  std::string address(const Access& access) {
    const Type type = program_.buffers[access.buffer];
    const std::string base = word({access.buffer, access.offset * width(type)});
    return concat("((", type_name(type), "*)", base, " + (", position(access), "))");
  }

  [[nodiscard]] bool is_packed(const Access& access) const {
    const int unit = std::min(geometry_.lanes, 16 / width(program_.buffers[access.buffer]));
    const auto is_whole = [&](Size count) { return count % unit == 0; };
    return access.strides.back() == 1 && is_whole(access.offset) &&
           std::all_of(access.strides.begin(), access.strides.end() - 1, is_whole) &&
           !(std::cmp_less(access.buffer, misaligned_.size()) && misaligned_[access.buffer]);
  }

  [[nodiscard]] std::string value(int i) const {
    return concat('v', i, code_[i].by_column ? "[j]" : "");
  }

  std::string constant(const Real& number) {
    if (program_.arithmetic == Type::kDouble) {
      return concat("__longlong_as_double(", word({.value = number.bits}), ')');
    }
    const auto narrowed = [](std::int64_t bits, std::int64_t) -> std::int64_t {
      return std::bit_cast<std::uint32_t>(static_cast<float>(std::bit_cast<double>(bits)));
    };
    return concat("__uint_as_float((unsigned)", word({.value = Size::apply(narrowed, number.bits)}),
                  ')');
  }

  std::string expression(const Instruction& instruction) {
    if (instruction.kind == Kind::kConstant) return constant(instruction.value);
    if (instruction.kind == Kind::kMap) {
      std::string text(pattern_of(instruction.fn));
      for (std::size_t at = text.find('$'); at != std::string::npos; at = text.find('$')) {
        text.replace(at, 2, value(instruction.arguments.at(text[at + 1] - '0')));
      }
      return text;
    }
    const Access& access = instruction.access;
    const std::string lane =
        access.strides.back() != 0 ? "j * " + integer(access.strides.back()) : "0";
    if (instruction.kind == Kind::kLoad) return concat("widen(", address(access), '[', lane, "])");
    const std::string offset = integer(access.offset);
    return concat("(T)(", offset, " + ", position(access), " + ", lane, ')');
  }

  void compute(int i) {
    const Instruction& instruction = code_[i];
    if (!instruction.by_column) return line("const T v", i, " = ", expression(instruction), ';');
    if (instruction.kind == Kind::kLoad && is_packed(instruction.access)) {
      return line("T v", i, "[V]; load_pack(", address(instruction.access), ", v", i, ");");
    }
    line("T v", i, "[V]; LANES v", i, "[j] = ", expression(instruction), ';');
  }

  void store(const std::string& lane_value, const Access& access) {
    if (is_packed(access)) {
      return line("{ T x[V]; LANES x[j] = ", lane_value, "; store_pack(x, ", address(access),
                  "); }");
    }
    const std::string to = address(access);
    line("LANES narrow(", lane_value, ", ", to, "[j * ", integer(access.strides.back()), "]);");
  }

  // Where this thread's partial sums number `k` go.
  std::string partial(std::size_t k) {
    return concat("((T*)", word({geometry_.partial_buffer, 0}), " + ((long long)", k,
                  " * gridDim.y + blockIdx.y) * columns + own)");
  }

  void write_row() {
    line("const bool has_row = first + (I)threadIdx.y < rows;");
    split("has_row ? first + (I)threadIdx.y : rows - 1", 0, loop_.row_axes);
    for (const Sweeps::Sweep& sweep : sweeps_.sweeps) write_sweep(sweep);
    for (const int i : sweeps_.finally) compute(i);
    for (const int s : loop_.stores_of(Store::Kind::kRow)) {
      line("if (has_row && blockIdx.x == 0 && threadIdx.x == 0) narrow(",
           value(loop_.stores[s].value), ", *", address(loop_.stores[s].access), ");");
    }
  }

  void write_sweep(const Sweeps::Sweep& sweep) {
    const auto combine = [&](int i) { return code_[i].fn == Fn::kAdd ? "sum" : "greatest"; };
    for (const int i : sweep.per_row) compute(i);
    std::vector<int> reductions;
    for (const int i : sweep.per_column) {
      if (code_[i].kind != Kind::kRowReduce) continue;
      reductions.push_back(i);
      line("T v", i, " = ", code_[i].fn == Fn::kAdd ? "0" : "-__uint_as_float(0x7f800000u)", ';');
    }
    if (!geometry_.resident) {
      // Narrow loads need more of them in flight.
      line("_Pragma(\"unroll ", std::clamp<std::int64_t>(16 / geometry_.lanes, 2, 8),
           "\") for (I own = threadIdx.x * V; own < columns; own += TX * V) {");
      line("const bool has_column = true;");
      split("own", loop_.row_axes, std::ssize(loop_.extents));
    }
    for (const int i : sweep.per_column) {
      if (code_[i].kind != Kind::kRowReduce) {
        compute(i);
        continue;
      }
      line("if (has_column) { LANES v", i, " = ", combine(i), "(v", i, ", ",
           value(code_[i].arguments.front()), "); }");
    }
    if (&sweep == &sweeps_.sweeps.back()) write_stores();
    if (!geometry_.resident) line("}");
    for (const int i : reductions) line('v', i, " = across_row<", combine(i), ">(v", i, ");");
  }

  void write_stores() {
    line("if (has_row && has_column) {");
    for (const int s : loop_.stores_of(Store::Kind::kElement)) {
      store(value(loop_.stores[s].value), loop_.stores[s].access);
    }
    for (std::size_t k = 0; k < sums_.size(); ++k) {
      const std::string term = value(loop_.stores[sums_[k]].value);
      if (geometry_.resident) {
        line("LANES s", sums_[k], "[j] += ", term, ';');
      } else {
        line("{ T* s = ", partial(k), "; LANES s[j] = (first == (I)blockIdx.y ? 0 : s[j]) + ", term,
             "; }");
      }
    }
    line("}");
  }

  void write_sums() {
    for (std::size_t k = 0; k < sums_.size(); ++k) {
      line("down_columns(s", sums_[k], ");");
      line("if (has_column && threadIdx.y == 0) {");
      if (geometry_.partial_buffer >= 0) {
        line("store_pack(s", sums_[k], ", ", partial(k), ");");
      } else {
        store(concat('s', sums_[k], "[j]"), loop_.stores[sums_[k]].access);
      }
      line("}");
    }
  }

  const LoopProgram& program_;
  const Loop& loop_;
  const std::vector<Instruction>& code_;
  const CudaGeometry& geometry_;
  const std::vector<bool>& misaligned_;
  Sweeps sweeps_;
  std::vector<int> sums_;
  std::ostringstream body_;
  std::vector<CudaLaunch::Word> words_;
  Size reach_ = 0;  // The highest position that the kernel computes.
};

}  // namespace

CudaLaunch write_cuda_kernel(const LoopProgram& program, const Loop& loop,
                             const CudaGeometry& geometry, const std::vector<bool>& misaligned) {
  CudaLaunch launch = KernelWriter(program, loop, geometry, misaligned).write();
  if (launch.words.size() > 500) throw Unfusable("a kernel's parameters would pass 4 KiB");
  return launch;
}

}  // namespace lowtide::fusion
