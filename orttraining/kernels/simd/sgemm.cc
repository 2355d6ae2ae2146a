// Goto's blocking: a panel of b is packed to stay in the second-level cache, and slivers of a pass
// by it. It uses no inline function that code for another instruction set could share.
#include "orttraining/kernels/sgemm.h"

#include <immintrin.h>

namespace lowtide::sgemm {
namespace {

using std::int64_t;

constexpr int64_t kLanes = 16, kVectors = kColumns / kLanes;
// Sums restart at each kDepth terms, which also keeps their rounding error at a library's.
constexpr int64_t kDepth = 256;
constexpr int64_t kPanelColumns = 8 * kColumns;
constexpr int64_t kPackedRows = 8 * kRows;

struct alignas(64) Scratch {
  float b[kDepth * kPanelColumns];
  float a[kDepth * kPackedRows];
};

// It is on the heap, so that threads which never multiply pay nothing for it.
Scratch& scratch() {
  struct Owner {
    Scratch* memory = new Scratch;
    Owner() = default;
    Owner(const Owner&) = delete;
    Owner& operator=(const Owner&) = delete;
    ~Owner() { delete memory; }
  };
  static thread_local const Owner kOwner;
  return *kOwner.memory;
}

int64_t lesser(int64_t a, int64_t b) {
  return a < b ? a : b;
}

__mmask16 first_lanes(int64_t count) {
  return count <= 0 ? 0 : static_cast<__mmask16>((1U << lesser(count, kLanes)) - 1);
}

Matrix from(Matrix matrix, int64_t row, int64_t column) {
  if (matrix.data != nullptr)
    matrix.data += row * matrix.row_stride + column * matrix.column_stride;
  return matrix;
}

// Copies `depth` rows of `count` adjacent elements to rows of `width`, padded with zeros.
void pack_rows(const float* source, int64_t stride, int64_t depth, int64_t count, int64_t width,
               float* to) {
  for (int64_t p = 0; p < depth; ++p, source += stride, to += width) {
    for (int64_t j = 0; j < width; j += kLanes) {
      _mm512_store_ps(to + j, _mm512_maskz_loadu_ps(first_lanes(count - j), source + j));
    }
  }
}

// Four rounds of the perfect shuffle transpose 16 by 16.
void transpose(__m512 (&rows)[kLanes]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(kLanes / 2));
  for (int round = 0; round < 4; ++round) {
    __m512 next[kLanes];
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + kLanes / 2]);
      next[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + kLanes / 2]);
    }
    for (int64_t i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// As pack_rows() to a width of kColumns, from a source whose columns are the adjacent runs.
void pack_columns(const float* source, int64_t stride, int64_t depth, int64_t count, float* to) {
  static_assert(kDepth % kLanes == 0);
  for (int64_t j = 0; j < kColumns; j += kLanes) {
    for (int64_t p = 0; p < depth; p += kLanes) {
      __m512 block[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        block[i] = j + i < count ? _mm512_maskz_loadu_ps(first_lanes(depth - p),
                                                         source + (j + i) * stride + p)
                                 : _mm512_setzero_ps();
      }
      transpose(block);
      for (int64_t i = 0; i < kLanes; ++i) _mm512_store_ps(to + (p + i) * kColumns + j, block[i]);
    }
  }
}

// One block of the result. `block.b` is packed.
void multiply_block(const Problem& block) {
  // Rows past the end repeat the last one, and are not stored.
  const float* a[kRows];
  __m512 sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int64_t i = 0; i < kRows; ++i) {
    const int64_t row = lesser(i, block.m - 1);
    a[i] = block.a.data + row * block.a.row_stride;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      sums[i][v] = _mm512_setzero_ps();
      __builtin_prefetch(block.c + row * block.c_stride + v * kLanes, 1, 3);
    }
  }
  const float* b = block.b.data;
  for (int64_t p = 0, at = 0; p < block.k; ++p, at += block.a.column_stride, b += kColumns) {
    __m512 terms[kVectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) terms[v] = _mm512_load_ps(b + v * kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kRows; ++i) {
      const __m512 factor = _mm512_set1_ps(a[i][at]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) {
        sums[i][v] = _mm512_fmadd_ps(factor, terms[v], sums[i][v]);
      }
    }
  }
#pragma GCC unroll 4
  for (int64_t v = 0; v < kVectors; ++v) {
    const __mmask16 lanes = first_lanes(block.n - v * kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kRows; ++i) {
      if (i >= block.m) continue;
      __m512 total = sums[i][v];
      if (block.start.data != nullptr) {
        total += _mm512_maskz_loadu_ps(lanes, from(block.start, i, v * kLanes).data);
      }
      _mm512_mask_storeu_ps(block.c + i * block.c_stride + v * kLanes, lanes, total);
    }
  }
}

// A problem of at most kDepth by kPanelColumns in b.
void multiply_panel(const Problem& panel, Scratch& packed) {
  for (int64_t j = 0; j < panel.n; j += kColumns) {
    const Matrix b = from(panel.b, 0, j);
    const int64_t count = lesser(kColumns, panel.n - j);
    if (b.column_stride == 1) {
      pack_rows(b.data, b.row_stride, panel.k, count, kColumns, packed.b + j * kDepth);
    } else {
      pack_columns(b.data, b.column_stride, panel.k, count, packed.b + j * kDepth);
    }
  }
  for (int64_t first = 0; first < panel.m; first += kPackedRows) {
    const int64_t rows = lesser(kPackedRows, panel.m - first);
    Matrix a = from(panel.a, first, 0);
    if (a.column_stride != 1) {  // Long strides map to few of the cache's sets.
      pack_rows(a.data, a.column_stride, panel.k, rows, kPackedRows, packed.a);
      a = {packed.a, 1, kPackedRows};
    }
    for (int64_t i = 0; i < rows; i += kRows) {
      for (int64_t j = 0; j < panel.n; j += kColumns) {
        multiply_block({.m = rows - i,
                        .n = panel.n - j,
                        .k = panel.k,
                        .a = from(a, i, 0),
                        .b = {packed.b + j * kDepth, kColumns, 1},
                        .start = from(panel.start, first + i, j),
                        .c = panel.c + (first + i) * panel.c_stride + j,
                        .c_stride = panel.c_stride});
      }
    }
  }
}

}  // namespace

void multiply(const Problem& problem) {
  Scratch& packed = scratch();
  const Matrix so_far{problem.c, problem.c_stride, 1};
  for (int64_t j = 0; j < problem.n; j += kPanelColumns) {
    for (int64_t p = 0; p < problem.k; p += kDepth) {
      multiply_panel({.m = problem.m,
                      .n = lesser(kPanelColumns, problem.n - j),
                      .k = lesser(kDepth, problem.k - p),
                      .a = from(problem.a, 0, p),
                      .b = from(problem.b, p, j),
                      .start = from(p == 0 ? problem.start : so_far, 0, j),
                      .c = problem.c + j,
                      .c_stride = problem.c_stride},
                     packed);
    }
  }
}

}  // namespace lowtide::sgemm
