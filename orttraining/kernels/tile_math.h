#pragma once

#include <cstdint>

#include "core/fusion/scalar.h"

// Arithmetic on the tiles of a fused loop. tile_math.cc is compiled once for each instruction set.
namespace lowtide::fusion {

// Tiles are padded to this many elements, which is a multiple of every vector's length.
inline constexpr std::int64_t kLanes = 16;

template <typename T>
struct Operand {
  const T* data = nullptr;
  std::int64_t step = 1;  // Zero if it is one value, repeated kLanes times.
};

// A rectangle of a tensor. The strides are in elements.
struct Patch {
  void* data;
  Type type;
  std::int64_t rows, columns, row_stride, column_stride;
};

template <typename T>
struct TileMath {
  // Works on whole vectors, so up to kLanes - 1 elements past `count`. `out` may be an argument.
  // Meanwhile it prefetches as many elements from `ahead`, which may point anywhere.
  void (*map)(Fn fn, const Operand<T>* arguments, T* out, std::int64_t count, const T* ahead);
  void (*load)(const Patch& from, T* tile);
  void (*store)(const T* tile, const Patch& to);
  // These take a dense tile of `rows` by `columns`, and update one total for each row or column.
  void (*reduce_rows)(Fn fn, const T* tile, std::int64_t rows, std::int64_t columns,
                      double* totals);
  void (*sum_columns)(const T* tile, std::int64_t rows, std::int64_t columns, double* totals);
};

struct TileMaths {
  TileMath<float> floats;
  TileMath<double> doubles;
};

// NOLINTBEGIN(readability-identifier-naming): the suffixes are PyTorch's CPU_CAPABILITY.
const TileMaths& tile_maths_DEFAULT();
const TileMaths& tile_maths_AVX2();
const TileMaths& tile_maths_AVX512();
// NOLINTEND(readability-identifier-naming)

}  // namespace lowtide::fusion
