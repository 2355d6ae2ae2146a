#pragma once

#include <cstddef>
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

// One map of a chain, in which each takes the result of the one before. Those results stay in
// registers, where a lone map would store a tile and load it again.
template <typename T>
struct Link {
  Fn fn;
  bool is_reversed;  // The chain's value is its second argument, and not its first.
  Operand<T> others[2];
};

// Whether it can be a link, with the chain's value as that argument.
constexpr bool can_link(Fn fn, std::size_t argument) {
  return fn == Fn::kAdd || fn == Fn::kSub || fn == Fn::kMul ||
         (argument == 0 && (fn == Fn::kMax || fn == Fn::kLessEqual || fn == Fn::kWhere));
}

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
  // The same for a chain that begins with the value `first`. It prefetches from several places.
  void (*chain)(Operand<T> first, const Link<T>* links, std::int64_t length, T* out,
                std::int64_t count, const T* const* ahead, std::int64_t streams);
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
