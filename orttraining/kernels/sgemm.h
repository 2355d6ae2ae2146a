#pragma once

#include <cstdint>

// A float32 matrix product for one thread, in AVX-512.
namespace lowtide::sgemm {

// The block of the result that is held in registers.
inline constexpr std::int64_t kRows = 6, kColumns = 64;

// The strides are in elements, and one of them is 1.
struct Matrix {
  const float* data;
  std::int64_t row_stride, column_stride;
};

// c = start + a b, where a is m by k and b is k by n. k is positive.
struct Problem {
  std::int64_t m, n, k;
  Matrix a, b;
  Matrix start;  // Null for zero. Its columns are adjacent. It may be c, or one row with no stride.
  float* c;
  std::int64_t c_stride;
};

// The order of an element's sum depends on k alone, so a problem may be split along m and n freely.
void multiply(const Problem& problem);

}  // namespace lowtide::sgemm
