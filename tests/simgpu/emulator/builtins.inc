// CUDA's built-in names, for generated kernels that are compiled for the host. It includes no
// standard header, since reading one takes longer than compiling the kernel.
#include "tests/simgpu/emulator/thread_state.h"

extern "C" { simgpu::ThreadState* simgpu_thread; }

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static  // Blocks run one after another.
#define threadIdx (simgpu_thread->thread)
#define blockIdx (simgpu_thread->block)
#define gridDim (simgpu_thread->grid)
#define block_memory (simgpu_thread->memory)
#define __syncthreads() simgpu_thread->barrier()
#define memcpy __builtin_memcpy
#define assert(condition) ((condition) || (simgpu_thread->has_failed = true))

namespace builtins {
#define UNARY(name)                                                   \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
UNARY(cos) UNARY(erf) UNARY(exp) UNARY(fabs) UNARY(log) UNARY(log1p) UNARY(sin) UNARY(sqrt) UNARY(tanh)
static inline float pow(float x, float y) { return __builtin_powf(x, y); }
static inline double pow(double x, double y) { return __builtin_pow(x, y); }
}
using namespace builtins;

#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define half_to_float(bits) ((float)__builtin_bit_cast(_Float16, (unsigned short)(bits)))
#define float_to_half(x) __builtin_bit_cast(unsigned short, (_Float16)(x))

// Threads run one at a time.
template <typename T> static void atomicAdd(T* sum, T value) { *sum += value; }

// A thread may post its next value before a slower one has read this one, so two rows alternate.
template <typename T> static T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  static T posted[2][simgpu::kMaxBlockThreads];
  T* row = posted[simgpu_thread->barriers_passed % 2];
  row[simgpu_thread->rank] = value;
  __syncthreads();
  assert(lane_mask < 32);
  return row[simgpu_thread->rank ^ lane_mask];
}
