// Enough of CUDA to run the generated kernels on a CPU. Each thread of a block is a coroutine, and
// the order in which they run is reversed at every barrier, so that a missing one shows.
#include <assert.h>
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(threads)

struct Dim { unsigned x, y; };
static Dim threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, threads[1024];
static char stacks[1024][1 << 15];
static bool finished[1024];
static unsigned current;
static void (*kernel)(const long long*);
static const long long* words;

template <typename To, typename From> static To same_bits(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}
static float __uint_as_float(unsigned x) { return same_bits<float>(x); }
static unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
static double __longlong_as_double(long long x) { return same_bits<double>(x); }
static float half_to_float(unsigned short x) { return same_bits<_Float16>(x); }
static unsigned short float_to_half(float x) { return same_bits<unsigned short>((_Float16)x); }
static void __syncthreads() { swapcontext(&threads[current], &scheduler); }

template <typename T> static T __shfl_xor_sync(unsigned, T x, int distance) {
  static T offered[1024];
  assert(distance < 32);
  offered[current] = x;
  __syncthreads();
  x = offered[current ^ distance];
  __syncthreads();
  return x;
}

static void run_thread() {
  kernel(words);
  finished[current] = true;
}

extern "C" void launch(void (*entry)(const long long*), const long long* parameters,
                       const unsigned* grid, const unsigned* block) {
  const unsigned count = block[0] * block[1];
  assert(count <= 1024 && count % 32 == 0 && grid[1] <= 65535);
  kernel = entry;
  words = parameters;
  gridDim = {grid[0], grid[1]};
  for (unsigned b = 0; b < grid[0] * grid[1]; ++b) {
    blockIdx = {b % grid[0], b / grid[0]};
    for (unsigned t = 0; t < count; ++t) {
      getcontext(&threads[t]);
      threads[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
      threads[t].uc_link = &scheduler;
      makecontext(&threads[t], run_thread, 0);
      finished[t] = false;
    }
    for (unsigned round = b; !finished[0]; ++round) {
      for (unsigned t = 0; t < count; ++t) {
        current = round % 2 ? t : count - 1 - t;
        assert(!finished[current] && "a thread has skipped a barrier");
        threadIdx = {current % block[0], current / block[0]};
        swapcontext(&scheduler, &threads[current]);
      }
    }
  }
}
