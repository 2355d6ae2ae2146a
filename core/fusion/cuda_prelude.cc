#include "core/fusion/cuda_source.h"

namespace lowtide::fusion {

// A block is TX threads along the columns by TY along the rows, and a thread takes V columns at a
// time. Off the device, whoever compiles this supplies the conversions of Half, and `block_memory`.
std::string_view cuda_prelude() {
  return R"(
#define INLINE __device__ __forceinline__
#define LANES _Pragma("unroll") for (int j = 0; j < V; ++j)
#define GROUP _Pragma("unroll") for (int u = 0; u < U; ++u)
#define EACH(k, count) _Pragma("unroll") for (int k = 0; k < (count); ++k)
#define LOWEST (-(T)__uint_as_float(0x7f800000u))
struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

#ifdef __CUDA_ARCH__
extern __shared__ __align__(16) char block_memory[];
INLINE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
INLINE unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

template <typename S> INLINE T widen(S x) { return (T)x; }
INLINE T widen(Half x) { return half_to_float(x.bits); }
INLINE T widen(BFloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
template <typename S> INLINE void narrow(T x, S& to) { to = (S)x; }
INLINE void narrow(T x, Half& to) { to.bits = float_to_half((float)x); }
// One instruction rounds a pair, and a GPU runs it faster than that for a single number.
INLINE unsigned two_bfloats(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const unsigned a = __float_as_uint(low), b = __float_as_uint(high);
  return (low != low ? 0x7fc0 : (a + 0x7fff + (a >> 16 & 1)) >> 16) |
         (high != high ? 0x7fc0 : (b + 0x7fff + (b >> 16 & 1)) >> 16) << 16;
#endif
}
INLINE void narrow(T x, BFloat16& to) { to.bits = two_bfloats((float)x, 0); }
template <typename S> INLINE T rounded(T x) {
  S stored;
  narrow(x, stored);
  return widen(stored);
}
template <> INLINE T rounded<BFloat16>(T x) { return __uint_as_float(two_bfloats(0, (float)x)); }

template <typename S> struct alignas(sizeof(S) * V < 16 ? sizeof(S) * V : 16) Pack { S lane[V]; };
template <typename S> INLINE void load_pack(const S* from, T* x) {
  const Pack<S> pack = *reinterpret_cast<const Pack<S>*>(from);
  LANES x[j] = widen(pack.lane[j]);
}
template <typename S> INLINE void narrow_pack(const T* x, Pack<S>& pack) {
  LANES narrow(x[j], pack.lane[j]);
}
INLINE void narrow_pack(const T* x, Pack<BFloat16>& pack) {
  if (V == 1) narrow(x[0], pack.lane[0]);
  EACH(k, V / 2) {
    const unsigned pair = two_bfloats((float)x[2 * k], (float)x[2 * k + 1]);
    memcpy(pack.lane + 2 * k, &pair, 4);
  }
}
template <typename S> INLINE void store_pack(const T* x, S* to) {
  Pack<S> pack;
  narrow_pack(x, pack);
#ifdef __CUDA_ARCH__
  // Left to itself, the compiler splits some of these stores.
  EACH(k, (int)sizeof pack / 16) {
    unsigned word[4];
    memcpy(word, (const char*)&pack + 16 * k, 16);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" :: "l"((char*)to + 16 * k),
                 "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]) : "memory");
  }
  if (sizeof pack >= 16) return;
#endif
  *reinterpret_cast<Pack<S>*>(to) = pack;
}

// Lanes from `lo` to before `hi` are inside the row.
INLINE int nearest(int j, int lo, int hi) { return j < lo ? lo : j < hi ? j : hi - 1; }
template <typename S> INLINE void store_inside(const T* x, S* to, int lo, int hi) {
  if (hi - lo == V && (long long)to % alignof(Pack<S>) == 0) return store_pack(x, to);
  LANES if (lo <= j && j < hi) narrow(x[j], to[j]);
}
INLINE void fill_outside(T* x, int lo, int hi, T neutral) {
  if (hi - lo < V) { LANES x[j] = lo <= j && j < hi ? x[j] : neutral; }
}

// A pack as it lies in memory: `skew` bytes into aligned units of 16.
struct alignas(16) Unit { unsigned word[4]; };
template <typename S> struct Raw {
  static const int units = (sizeof(S) * V + 15) / 16;
  Unit unit[units + 1];
  int skew;
};
// The pack is at `at` in a run of `length` elements, and nothing outside that run is read. Lanes
// outside it repeat the nearest one inside.
template <bool aligned, bool edges, typename S> INLINE Raw<S> fetch(const S* from, I at, I length) {
  const int units = Raw<S>::units, size = sizeof(S), skew = aligned ? 0 : (long long)from & 15;
  Raw<S> raw = {};
  if ((aligned && !edges) || (at >= skew / size && length - at >= V + (-skew & 15) / size)) {
    const Unit* first = (const Unit*)((const char*)from - skew);
    EACH(k, units) raw.unit[k] = first[k];
    if (skew != 0) raw.unit[units] = first[units];
    raw.skew = skew;
  } else {
    const int lo = at < 0 ? -at : 0, hi = length - at < V ? length - at : V;
    Pack<S> pack;
    LANES pack.lane[j] = from[nearest(j, lo, hi)];
    memcpy(raw.unit, &pack, sizeof pack);
  }
  return raw;
}
// Shifts the skew away. This waits for the load, so it is apart from fetch().
template <typename S> INLINE Raw<S> settled(const Raw<S>& raw) {
  const int words = 4 * Raw<S>::units;
  unsigned word[words + 4];
  EACH(n, words + 4) word[n] = raw.unit[n / 4].word[n % 4];
  EACH(n, words + 2) word[n] = raw.skew & 8 ? word[n + 2] : word[n];
  EACH(n, words + 1) word[n] = raw.skew & 4 ? word[n + 1] : word[n];
  Raw<S> result = {};
  EACH(n, words) {
    const unsigned long long both = (unsigned long long)word[n + 1] << 32 | word[n];
    result.unit[n / 4].word[n % 4] = sizeof(S) < 4 ? (unsigned)(both >> 8 * (raw.skew & 3)) : word[n];
  }
  return result;
}
template <typename S> INLINE void unpack(const Raw<S>& raw, T* x) {
  const Raw<S> plain = settled(raw);
  Pack<S> pack;
  memcpy(&pack, plain.unit, sizeof pack);
  LANES x[j] = widen(pack.lane[j]);
}

// The block's memory has planes of `slots` units. A slot is only ever used by one thread.
INLINE Unit& in_block(int start, int plane, int slots, int slot) {
  return ((Unit*)block_memory)[start + plane * slots + slot];
}
template <typename S> INLINE void keep(const Raw<S>& raw, int start, int slots, int slot) {
  const Raw<S> plain = settled(raw);
  EACH(k, Raw<S>::units) in_block(start, k, slots, slot) = plain.unit[k];
}
template <typename S> INLINE Raw<S> recall(int start, int slots, int slot) {
  Raw<S> raw = {};
  EACH(k, Raw<S>::units) raw.unit[k] = in_block(start, k, slots, slot);
  return raw;
}
INLINE void add_in_block(T* x, bool is_first, int start, int slots, int slot) {
  T before[V] = {};
  if (!is_first) unpack(recall<T>(start, slots, slot), before);
  LANES x[j] += before[j];
  Raw<T> raw = {};
  memcpy(raw.unit, x, sizeof(T) * V);
  keep(raw, start, slots, slot);
}

INLINE T sum(T a, T b) { return a + b; }
INLINE T greatest(T a, T b) { return a > b || a != a ? a : b; }
INLINE T least(T a, T b) { return a < b || a != a ? a : b; }
// As greatest(), but for the sign of a zero.
INLINE T higher(T a, T b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if (sizeof(T) == 4) {
    float x;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"((float)a), "f"((float)b));
    return x;
  }
#endif
  return greatest(a, b);
}
// Takes `x` into a running maximum, and into the sum of exponentials relative to it.
INLINE void add_exponentials(const T* x, T& top, T& total) {
  const T before = top;
  LANES top = higher(top, x[j]);
  const T origin = top == LOWEST ? 0 : top;
  T added = 0;
  LANES added += exp(x[j] - origin);
  total = total * exp(before - origin) + added;
}
INLINE T required(T x) {
  assert(x != 0 && "a class label is out of bounds");
  return x;
}

// Every thread of the block must call these together.
template <T (*combine)(T, T)> INLINE T across_row(T x) {
  for (int d = (TX < 32 ? TX : 32) / 2; d > 0; d /= 2) {
    x = combine(x, __shfl_xor_sync(0xffffffffu, x, d));
  }
  if (TX <= 32) return x;
  const int warps = (TX + 31) / 32;
  __shared__ T totals[TY][warps];
  __syncthreads();
  if (threadIdx.x % 32 == 0) totals[threadIdx.y][threadIdx.x / 32] = x;
  __syncthreads();
  x = totals[threadIdx.y][threadIdx.x % warps];
  for (int d = warps / 2; d > 0; d /= 2) x = combine(x, __shfl_xor_sync(0xffffffffu, x, d));
  return x;
}
// Leaves the sums with the threads of the first row.
INLINE void down_columns(T* x) {
  if (TY == 1) return;
  __shared__ T totals[TY][V][TY == 1 ? 1 : TX];
  __syncthreads();
  LANES totals[threadIdx.y][j][threadIdx.x] = x[j];
  __syncthreads();
  if (threadIdx.y != 0) return;
  for (int y = 1; y < TY; ++y) {
    LANES x[j] += totals[y][j][threadIdx.x];
  }
}

// An exact division branches, and no load moves above a branch.
INLINE T share_of(T part, T whole) {
#ifdef __CUDA_ARCH__
  if (sizeof(T) == 4) return __fdividef(part, whole);
#endif
  return part / whole;
}
// Two sets of values become one. Each has means, sums of squares around them, and one count.
INLINE void merge_moments(T* mean, T* squares, T& count, const T* mean2, const T* squares2, T count2) {
  const T share = share_of(count2, count + count2), weight = count * share;
  LANES {
    const T distance = mean2[j] - mean[j];
    mean[j] += distance * share;
    squares[j] += squares2[j] + distance * (distance * weight);
  }
  count += count2;
}
// As down_columns(), for such sets.
INLINE void down_moments(T* mean, T* squares, T* count) {
  __shared__ T sets[TY][2 * V + 1][TX];
  LANES sets[threadIdx.y][j][threadIdx.x] = mean[j];
  LANES sets[threadIdx.y][V + j][threadIdx.x] = squares[j];
  sets[threadIdx.y][2 * V][threadIdx.x] = count[0];
  __syncthreads();
  if (threadIdx.y != 0) return;
  for (int y = 1; y < TY; ++y) {
    T set[2 * V + 1];
    EACH(k, 2 * V + 1) set[k] = sets[y][k][threadIdx.x];
    if (set[2 * V] > 0) merge_moments(mean, squares, count[0], set, set + V, set[2 * V]);
  }
  LANES count[j] = count[0];
}
)";
}

}  // namespace lowtide::fusion
