// Everything here but the last function has internal linkage or lies in PyTorch's namespace for
// CPU_CAPABILITY, so that the linker cannot give one instruction set's code to another.
#include "orttraining/kernels/tile_math.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

namespace lowtide::fusion {
namespace {

using at::vec::Vectorized;
using std::int64_t;

// Sleef's is several times slower. Near zero this is the odd polynomial of Cephes' tanhf.
Vectorized<float> tanh_of(Vectorized<float> x) {
  using V = Vectorized<float>;
  const V square = x * x;
  V series(-5.70498872745e-3F);
  for (const float c :
       {2.06390887954e-2F, -5.37397155531e-2F, 1.33314422036e-1F, -3.33332819422e-1F}) {
    series = at::vec::fmadd(series, square, V(c));
  }
  const V size = x.abs();
  const V near = at::vec::fmadd(series * square, size, size);
  const V far = V(1) - V(2) / ((size + size).exp() + V(1));
  return V::blendv(far, near, size < V(0.625F)) | (x & V(-0.0F));
}

Vectorized<double> tanh_of(Vectorized<double> x) {
  return x.tanh();
}

// PyTorch's vector erf is several roundings off, which GELU's negative tail magnifies. This is
// 1 - exp(x * q(x)), where q is a minimax fit on [0, 4] that is within 3e-9 of erf before rounding.
Vectorized<float> erf_of(Vectorized<float> x) {
  using V = Vectorized<float>;
  const V size = at::vec::minimum(x.abs(), V(4));
  V q(8.04381398e-6F);
  for (const float c : {-1.06026557e-4F, 5.87950344e-4F, -1.57675939e-3F, 5.8780588e-5F,
                        1.92171428e-2F, -1.02799214e-1F, -6.36616111e-1F, -1.12837934F}) {
    q = at::vec::fmadd(q, size, V(c));
  }
  return (V(1) - (q * size).exp()) | (x & V(-0.0F));
}

Vectorized<double> erf_of(Vectorized<double> x) {
  return x.erf();
}

template <typename Narrow, typename T>
Vectorized<T> rounded(Vectorized<T> x) {
  if constexpr (std::is_same_v<T, float> && !std::is_same_v<Narrow, float>) {
    return std::get<0>(
        at::vec::convert_to_float<Narrow>(at::vec::convert_from_float<Narrow>(x, x)));
  } else {
    T lanes[Vectorized<T>::size()];
    x.store(lanes);
    for (T& lane : lanes) lane = static_cast<float>(static_cast<Narrow>(static_cast<float>(lane)));
    return Vectorized<T>::loadu(lanes);
  }
}

template <typename T>
void map(Fn fn, const Operand<T>* arguments, T* out, int64_t count, const T* ahead) {
  using V = Vectorized<T>;
  static_assert(kLanes % V::size() == 0);
  const Operand<T> first = arguments[0];
  const Operand<T> second = arguments[1];
  const Operand<T> third = arguments[2];
  const auto at = [](Operand<T> operand, int64_t i) {
    return V::loadu(operand.data + i * operand.step);
  };
  const int64_t padded = (count + kLanes - 1) / kLanes * kLanes;
  const auto each = [&](const auto& value) {
    for (int64_t i = 0; i < padded; i += V::size()) {
      __builtin_prefetch(ahead + i, 0, 2);
      value(i).store(out + i);
    }
  };
  const auto unary = [&](const auto& f) { each([&](int64_t i) { return f(at(first, i)); }); };
  const auto binary = [&](const auto& f) {
    each([&](int64_t i) { return f(at(first, i), at(second, i)); });
  };
  // clang-format off
  switch (fn) {
    case Fn::kNeg: return unary([](V x) { return x.neg(); });
    case Fn::kAbs: return unary([](V x) { return x.abs(); });
    case Fn::kExp: return unary([](V x) { return x.exp(); });
    case Fn::kLog: return unary([](V x) { return x.log(); });
    case Fn::kLog1p: return unary([](V x) { return x.log1p(); });
    case Fn::kSqrt: return unary([](V x) { return x.sqrt(); });
    case Fn::kSin: return unary([](V x) { return x.sin(); });
    case Fn::kCos: return unary([](V x) { return x.cos(); });
    case Fn::kTanh: return unary([](V x) { return tanh_of(x); });
    case Fn::kErf: return unary([](V x) { return erf_of(x); });
    case Fn::kToHalf: return unary([](V x) { return rounded<c10::Half>(x); });
    case Fn::kToBFloat16: return unary([](V x) { return rounded<c10::BFloat16>(x); });
    case Fn::kToFloat: return unary([](V x) { return rounded<float>(x); });
    case Fn::kRequire: return unary([](V x) { return x; });
    case Fn::kAdd: return binary([](V a, V b) { return a + b; });
    case Fn::kSub: return binary([](V a, V b) { return a - b; });
    case Fn::kMul: return binary([](V a, V b) { return a * b; });
    case Fn::kDiv: return binary([](V a, V b) { return a / b; });
    case Fn::kMax: return binary([](V a, V b) { return at::vec::maximum(a, b); });
    case Fn::kMin: return binary([](V a, V b) { return at::vec::minimum(a, b); });
    case Fn::kPow: return binary([](V a, V b) { return a.pow(b); });
    case Fn::kEqual: return binary([](V a, V b) { return a.eq(b); });
    case Fn::kLess: return binary([](V a, V b) { return a.lt(b); });
    case Fn::kLessEqual: return binary([](V a, V b) { return a.le(b); });
    case Fn::kWhere:
      return each([&](int64_t i) { return V::blendv(at(second, i), at(third, i), at(first, i) == V(0)); });
  }
  // clang-format on
}

// For the kVectors vectors from element `begin` on.
template <int64_t kVectors, typename T>
[[gnu::always_inline]] inline void chain_block(Operand<T> first, const Link<T>* links,
                                               int64_t length, T* out, int64_t begin,
                                               const T* const* ahead, int64_t streams) {
  using V = Vectorized<T>;
  V values[kVectors];
  const auto each = [&](Operand<T> operand, const auto& f) __attribute__((always_inline)) {
    const T* data = operand.data + begin * operand.step;
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVectors; ++v) {
      values[v] = f(values[v], V::loadu(data + v * V::size() * operand.step), v);
    }
  };
  each(first, [](V, V x, int64_t) { return x; });
  for (int64_t s = 0; s < streams; ++s) {
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVectors; ++v)
      __builtin_prefetch(ahead[s] + begin + v * V::size(), 0, 2);
  }
  for (const Link<T>* link = links; link != links + length; ++link) {
    const auto [other, last] = link->others;
    // clang-format off
    switch (link->fn) {
      case Fn::kAdd: each(other, [](V a, V b, int64_t) { return a + b; }); break;
      case Fn::kMul: each(other, [](V a, V b, int64_t) { return a * b; }); break;
      case Fn::kMax: each(other, [](V a, V b, int64_t) { return at::vec::maximum(a, b); }); break;
      case Fn::kLessEqual: each(other, [](V a, V b, int64_t) { return a.le(b); }); break;
      case Fn::kWhere:
        each(other, [&, last = last](V a, V b, int64_t v) {
          return V::blendv(b, V::loadu(last.data + (begin + v * V::size()) * last.step), a == V(0));
        });
        break;
      default:
        if (link->is_reversed) each(other, [](V a, V b, int64_t) { return b - a; });
        else each(other, [](V a, V b, int64_t) { return a - b; });
    }
    // clang-format on
  }
#pragma GCC unroll 8
  for (int64_t v = 0; v < kVectors; ++v) values[v].store(out + begin + v * V::size());
}

template <typename T>
void chain(Operand<T> first, const Link<T>* links, int64_t length, T* out, int64_t count,
           const T* const* ahead, int64_t streams) {
  constexpr int64_t kVectors = 8;
  constexpr int64_t kSize = Vectorized<T>::size();
  const int64_t padded = (count + kLanes - 1) / kLanes * kLanes;
  int64_t i = 0;
  for (; i + kVectors * kSize <= padded; i += kVectors * kSize) {
    chain_block<kVectors>(first, links, length, out, i, ahead, streams);
  }
  for (; i < padded; i += kSize) chain_block<1>(first, links, length, out, i, ahead, streams);
}

template <typename From, typename To>
void copy_run(const From* from, int64_t from_step, To* to, int64_t to_step, int64_t count) {
  constexpr bool kIsNarrow = sizeof(From) == 2 || sizeof(To) == 2;
  int64_t i = 0;
  if (from_step == 1 && to_step == 1) {
    constexpr int64_t kHalf = Vectorized<float>::size();
    if constexpr (sizeof(From) == 2 && std::is_same_v<To, float>) {
      for (; i + 2 * kHalf <= count; i += 2 * kHalf) {
        const auto [low, high] = at::vec::convert_to_float<From>(Vectorized<From>::loadu(from + i));
        low.store(to + i);
        high.store(to + i + kHalf);
      }
    } else if constexpr (sizeof(To) == 2 && std::is_same_v<From, float>) {
      using V = Vectorized<float>;
      for (; i + 2 * kHalf <= count; i += 2 * kHalf) {
        at::vec::convert_from_float<To>(V::loadu(from + i), V::loadu(from + i + kHalf))
            .store(to + i);
      }
    } else if constexpr (!kIsNarrow) {
      for (; i < count; ++i) to[i] = static_cast<To>(from[i]);
    }
  } else if (from_step == 0 && to_step == 1) {
    if constexpr (!kIsNarrow) {
      for (const auto value = static_cast<To>(*from); i < count; ++i) to[i] = value;
    }
  }
  for (; i < count; ++i) {
    if constexpr (kIsNarrow) {
      to[i * to_step] = static_cast<To>(static_cast<float>(from[i * from_step]));
    } else {
      to[i * to_step] = static_cast<To>(from[i * from_step]);
    }
  }
}

template <typename Visit>
void with_elements(const Patch& patch, const Visit& visit) {
  // clang-format off
  switch (patch.type) {
    case Type::kBool: return visit(static_cast<std::uint8_t*>(patch.data));
    case Type::kInt32: return visit(static_cast<std::int32_t*>(patch.data));
    case Type::kInt64: return visit(static_cast<int64_t*>(patch.data));
    case Type::kHalf: return visit(static_cast<c10::Half*>(patch.data));
    case Type::kBFloat16: return visit(static_cast<c10::BFloat16*>(patch.data));
    case Type::kFloat: return visit(static_cast<float*>(patch.data));
    case Type::kDouble: return visit(static_cast<double*>(patch.data));
  }
  // clang-format on
}

template <typename T>
void load(const Patch& from, T* tile) {
  with_elements(from, [&](const auto* data) {
    for (int64_t r = 0; r < from.rows; ++r) {
      copy_run(data + r * from.row_stride, from.column_stride, tile + r * from.columns, 1,
               from.columns);
    }
  });
}

template <typename T>
void store(const T* tile, const Patch& to) {
  with_elements(to, [&](auto* data) {
    for (int64_t r = 0; r < to.rows; ++r) {
      copy_run(tile + r * to.columns, 1, data + r * to.row_stride, to.column_stride, to.columns);
    }
  });
}

template <typename T, typename Combine>
T reduce_run(const T* data, int64_t count, T identity, const Combine& combine) {
  using V = Vectorized<T>;
  V lanes[4] = {V(identity), V(identity), V(identity), V(identity)};
  int64_t i = 0;
  for (; i + 4 * V::size() <= count; i += 4 * V::size()) {
    for (int64_t k = 0; k < 4; ++k)
      lanes[k] = combine(lanes[k], V::loadu(data + i + k * V::size()));
  }
  for (; i + V::size() <= count; i += V::size()) lanes[0] = combine(lanes[0], V::loadu(data + i));
  if (i < count) {
    lanes[1] = combine(lanes[1], V::set(V(identity), V::loadu(data + i, count - i), count - i));
  }
  return at::vec::vec_reduce_all<T>(
      combine, combine(combine(lanes[0], lanes[1]), combine(lanes[2], lanes[3])));
}

template <typename T>
void reduce_rows(Fn fn, const T* tile, int64_t rows, int64_t columns, double* totals) {
  using V = Vectorized<T>;
  for (int64_t r = 0; r < rows; ++r, tile += columns) {
    if (fn == Fn::kAdd) {
      totals[r] += reduce_run(tile, columns, T{0}, [](V a, V b) { return a + b; });
      continue;
    }
    const T highest = reduce_run(tile, columns, static_cast<T>(-HUGE_VAL),
                                 [](V a, V b) { return at::vec::maximum(a, b); });
    if (highest > totals[r] || highest != highest) totals[r] = highest;  // NOLINT(misc-redundant-*)
  }
}

template <typename T>
void sum_columns(const T* tile, int64_t rows, int64_t columns, double* totals) {
  int64_t r = 0;
  for (; r + 4 <= rows; r += 4, tile += 4 * columns) {
    for (int64_t c = 0; c < columns; ++c) {
      totals[c] += (tile[c] + tile[columns + c]) + (tile[2 * columns + c] + tile[3 * columns + c]);
    }
  }
  for (; r < rows; ++r, tile += columns) {
    for (int64_t c = 0; c < columns; ++c) totals[c] += tile[c];
  }
}

template <typename T>
constexpr TileMath<T> kMath{map<T>, chain<T>, load<T>, store<T>, reduce_rows<T>, sum_columns<T>};

}  // namespace

const TileMaths& C10_CONCATENATE(tile_maths_, CPU_CAPABILITY)() {
  static constexpr TileMaths kMaths{kMath<float>, kMath<double>};
  return kMaths;
}

}  // namespace lowtide::fusion
