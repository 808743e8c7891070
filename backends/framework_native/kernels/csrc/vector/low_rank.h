// The two thin matmuls of an adapter, always in float32. Each output is one chain of multiply-adds, as in matmul.h.
#pragma once

#include "strip.h"

namespace infer {
namespace {

// In floats. An adapter's weights are read once a step, from memory, in runs too short for the processor to foresee.
constexpr Index kLowRankAhead = 512;

template <int Rows>
__attribute__((noinline)) void shrink_tile(const float* rows, Index stride, Index inputs, const float* down, float* to,
                                           Index to_stride) {
  constexpr int kVecs = kLanes == kRankBlock ? 1 : 2;
  for (Index rank = 0; rank < kRankBlock; rank += kVecs * kLanes) {
    Tile<Rows, kVecs> tile;
    for (Index input = 0; input < inputs; input++) {
      const float* weights = down + input * kRankBlock + rank;
      __builtin_prefetch(weights + kLowRankAhead);
      tile.step(rows + input, stride, [&](int v) INLINE_LAMBDA { return load(weights + v * kLanes); });
    }
    tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { store(to + row * to_stride + rank + v * kLanes, sum); });
  }
}

void shrink(const float* rows, Index count, Index stride, Index inputs, const float* down, float* to, Index to_stride) {
  for_each_tile(count, [&](auto height, Index first) {
    shrink_tile<height.value>(rows + first * stride, stride, inputs, down, to + first * to_stride, to_stride);
  });
}

template <int Rows>
__attribute__((noinline)) void expand_tile(const MatmulTask& task, const AdaptedRows& adapted, Index first,
                                           StripSums& sums) {
  const auto own = [&](int row) INLINE_LAMBDA { return sums[adapted.rows[first + row] - task.first_row]; };
  const Index stride = adapted.shrunk_stride;
  for (int half = 0; half < 2; half++) {
    const HalfStrip up = adapted.up[task.first_panel / 2 * 2 + half];
    const float* shrunk = adapted.shrunk + first * stride + up.first_rank;
    Tile<Rows, 2> tile;
    for (Index rank = 0; rank < up.ranks; rank++) {
      tile.step(shrunk + rank, stride, [&](int v) INLINE_LAMBDA { return load(up.weights + (2 * rank + v) * kLanes); });
    }
    tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA {
      if (task.panels == 2 || v == task.first_panel % 2) own(row)[2 * v + half] += sum;
    });
  }
}

// Asks for the weights that `expand` will need once the strip's own matmul is done.
INLINE void prefetch_up(const MatmulTask& task) {
  for (const AdaptedRows* adapted = task.adapted; adapted < task.adapted + task.adapters; adapted++) {
    const HalfStrip* up = adapted->up + task.first_panel / 2 * 2;
    const float* end = up[1].weights + up[1].ranks * 2 * kLanes;
    for (const float* at = up[0].weights; at < end; at += kCacheLine / sizeof(float)) __builtin_prefetch(at, 0, 2);
  }
}

void expand(const MatmulTask& task, StripSums& sums) {
  for (const AdaptedRows* adapted = task.adapted; adapted < task.adapted + task.adapters; adapted++) {
    for_each_tile(adapted->count,
                  [&](auto height, Index first) { expand_tile<height.value>(task, *adapted, first, sums); });
  }
}

}  // namespace
}  // namespace infer
