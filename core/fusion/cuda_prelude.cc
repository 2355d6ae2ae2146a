#include "core/fusion/cuda_source.h"

namespace lowtide::fusion {

// A block is TX threads along the columns by TY along the rows, and a thread takes V columns at a
// time. Off the device, whoever compiles this supplies the conversions of Half.
std::string_view cuda_prelude() {
  return R"(
#define INLINE __device__ __forceinline__
#define LANES _Pragma("unroll") for (int j = 0; j < V; ++j)
struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

#ifdef __CUDA_ARCH__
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
INLINE void narrow(T x, BFloat16& to) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"((float)x));
#else
  const unsigned bits = __float_as_uint((float)x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
template <typename S> INLINE T rounded(T x) {
  S stored;
  narrow(x, stored);
  return widen(stored);
}

template <typename S> struct alignas(sizeof(S) * V < 16 ? sizeof(S) * V : 16) Pack { S lane[V]; };
template <typename S> INLINE void load_pack(const S* from, T* x) {
  const Pack<S> pack = *reinterpret_cast<const Pack<S>*>(from);
  LANES x[j] = widen(pack.lane[j]);
}
template <typename S> INLINE void store_pack(const T* x, S* to) {
  Pack<S> pack;
  LANES narrow(x[j], pack.lane[j]);
  *reinterpret_cast<Pack<S>*>(to) = pack;
}

INLINE T sum(T a, T b) { return a + b; }
INLINE T greatest(T a, T b) { return a > b || a != a ? a : b; }
INLINE T least(T a, T b) { return a < b || a != a ? a : b; }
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
  x = totals[threadIdx.y][0];
  for (int w = 1; w < warps; ++w) x = combine(x, totals[threadIdx.y][w]);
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
)";
}

}  // namespace lowtide::fusion
