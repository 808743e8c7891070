// The register tile under matmuls and attention.
//
// Each lane of each sum is one chain of multiply-adds in input order, so a tile's shape cannot change a result.
#pragma once

#include "vec.h"

namespace infer {
namespace {

template <int N>
struct Constant {
  static constexpr int value = N;
};

template <int Rows, int Vecs>
struct Tile {
  Vec sums[Rows][Vecs];

  // One by one: cleared as a block, the sums would be given a home in memory.
  INLINE Tile() {
    each([](int, int, Vec& sum) INLINE_LAMBDA { sum = Vec{}; });
  }

  // sums[row][v] = combine(inputs[row * stride], column(v), sums[row][v])
  template <class Column, class Combine>
  INLINE void step(const float* inputs, Index stride, Column column, Combine combine) {
    Vec columns[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) columns[v] = column(v);
    UNROLL for (int row = 0; row < Rows; row++) {
      const Vec input = splat(inputs[row * stride]);
      // Left free to reorder the steps, GCC spills sums and loses a third of the speed.
      UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = in_register(combine(input, columns[v], sums[row][v]));
    }
  }

  template <class Column>
  INLINE void step(const float* inputs, Index stride, Column column) {
    step(inputs, stride, column, [](Vec a, Vec b, Vec c) INLINE_LAMBDA { return fma(a, b, c); });
  }

  // Each word of the inputs and columns is two bf16 values.
  template <class Column>
  INLINE void dot_step(const float* inputs, Index stride, Column column) {
    step(inputs, stride, column, [](auto a, auto b, auto c) INLINE_LAMBDA { return bf16_dot(a, b, c); });
  }

  template <class Visit>
  INLINE void each(Visit visit) {
    UNROLL for (int row = 0; row < Rows; row++) { UNROLL for (int v = 0; v < Vecs; v++) visit(row, v, sums[row][v]); }
  }
};

// Calls work(Constant<rows>), for 1 <= rows <= Most.
template <int Most, class Work>
INLINE void with_height(Index rows, Work work) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_height<Most - 1>(rows, work);
  }
  work(Constant<Most>{});
}

INLINE Index tile_count(Index rows) { return (rows + kTileRows - 1) / kTileRows; }

// Calls work(height, first_row). Tiles are of nearly equal height, since a short last one would run slowly.
template <class Work>
INLINE void split_into_tiles(Index rows, Work work) {
  for (Index first = 0, left = tile_count(rows); left > 0; left--) {
    const Index height = uint32_t(rows - first + left - 1) / uint32_t(left);
    work(height, first);
    first += height;
  }
}

// The same, with the height as a Constant.
template <class Work>
INLINE void for_each_tile(Index rows, Work work) {
  split_into_tiles(rows, [&](Index height, Index first) INLINE_LAMBDA {
    with_height<kTileRows>(height, [&](auto constant) INLINE_LAMBDA { work(constant, first); });
  });
}

}  // namespace
}  // namespace infer
