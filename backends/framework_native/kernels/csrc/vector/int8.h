// Matmuls of int8 weights. Each row's inputs are rounded to 8 bits too, a block at a time, with a scale of their own.
//
// A block's sum is an exact integer, and blocks are added in input order, so every instruction set gives the same bits.
#pragma once

#include "rows.h"
#include "strip.h"

namespace infer {
namespace {

// A row's part of a block is these words of inputs, then its scale, then the number that its sums start from.
// A word holds four inputs or, for processors with no such dot product, two: the even ones of the four, then the odd.
template <bool Quads>
constexpr Index kInputWords = kBlockInputs / (Quads ? 4 : 2);
template <bool Quads>
constexpr Index kRowWords = kInputWords<Quads> + 2;

constexpr Index kInt8BlockBytes = (kBlockInputs / 2 + 1) * sizeof(Vec);

template <bool Quads>
INLINE void quantize_inputs(const float* row, Index first, Index width, float* to) {
  constexpr Index kVecs = kBlockInputs / kLanes;
  Vec values[kVecs];
  Ints sizes = {};  // compared as integers, a NaN is the largest, and so reaches the scale
  UNROLL for (Index v = 0; v < kVecs; v++) {
    values[v] = load_within(row, first + v * kLanes, width, 0);
    const Ints size = (Ints)values[v] & INT32_MAX;
    sizes = size > sizes ? size : sizes;
  }
  const float largest = __builtin_bit_cast(float, largest_lane(sizes)), inverse = largest > 1e-30f ? 127 / largest : 0;

  int8_t levels[kBlockInputs];
  Ints total = {};
  UNROLL for (Index v = 0; v < kVecs; v++) {
    const Ints level = (Ints)((Bits)(values[v] * inverse + kRounder) << 24) >> 24;
    const LaneBytes bytes = __builtin_convertvector(level, LaneBytes);
    __builtin_memcpy(levels + v * kLanes, &bytes, sizeof bytes);
    total += level;
  }
  if constexpr (Quads) {
    __builtin_memcpy(to, levels, sizeof levels);
  } else {
    int16_t pairs[kBlockInputs];
    for (Index at = 0; at < kBlockInputs; at += 4) {
      UNROLL for (Index each = 0; each < 4; each++) pairs[at + each] = levels[at + each / 2 + each % 2 * 2];
    }
    __builtin_memcpy(to, pairs, sizeof pairs);
  }
  const int32_t start = Quads ? -kQuadOffset * fold_lanes(total, [](auto a, auto b) { return a + b; }) : 0;
  to[kInputWords<Quads>] = largest / 127;
  __builtin_memcpy(to + kInputWords<Quads> + 1, &start, sizeof start);
}

template <bool Quads>
void fill_int8_band(const Band& band, const float* rows, Index stride, Index width, const Norm& norm) {
  const Index padded = band.padded_inputs;
  float* const normed = band.data + band.rows * padded;
  split_into_tiles(band.rows, [&](Index height, Index first) INLINE_LAMBDA {
    for (Index row = 0; row < height; row++) {
      const float* from = rows + (first + row) * stride;
      if (norm.weight) normalise(from, width, norm, normed), from = normed;
      float* to = band.data + first * padded + row * kRowWords<Quads>;
      for (Index at = 0; at < padded; at += kBlockInputs, to += height * kRowWords<Quads>) {
        quantize_inputs<Quads>(from, at, width, to);
      }
    }
  });
}

template <bool Quads, int Rows, int Panels>
__attribute__((noinline)) void multiply_int8_tile(const MatmulTask& task, Index first_row, Index first_panel,
                                                  Prefetcher& shared, StripSums& sums) {
  constexpr Index kWords = kRowWords<Quads>, kSteps = kBlockInputs / 4;
  const Index inputs = task.band.padded_inputs, panel_bytes = task.matrix->panel_bytes;
  const char* weights = task.matrix->data + first_panel * panel_bytes;
  const float* input = task.band.data + first_row * inputs;
  prefetch_outputs<Rows>(task, first_row, first_panel);

  // The integer sums take the registers.
  Vec* const totals = &sums[first_row][first_panel % 2 * 2];
  Tile<Rows, 2 * Panels> tile;
  tile.each([&](int row, int v, Vec) INLINE_LAMBDA { totals[4 * row + v] = Vec{}; });
  Prefetcher prefetcher = shared;
  for (Index blocks = inputs / kBlockInputs; blocks > 0; blocks--) {
    tile.each([&](int row, int, Vec& sum) INLINE_LAMBDA { sum = splat(input[(row + 1) * kWords - 1]); });
    UNROLL for (Index step = 0; step < kSteps; step++) {
      prefetcher.step<Panels * kInt8BlockBytes / kSteps>();
      const auto column = [&](int v) INLINE_LAMBDA {
        return load(weights + v / 2 * panel_bytes + (2 * step + v % 2) * sizeof(Vec));
      };
      if constexpr (Quads) {
        tile.step(
            input + step, kWords,
            [&](int v) INLINE_LAMBDA { return (Vec)((Bits)column(v) ^ kQuadOffset * 0x01010101u); },
            [](auto a, auto b, auto c) INLINE_LAMBDA { return quad_dot(a, b, c); });
      } else {
        UNROLL for (int odd = 0; odd < 2; odd++) {
          tile.step(
              input + 2 * step + odd, kWords,
              [&](int v) INLINE_LAMBDA { return (Vec)((Shorts)((Bits)column(v) << (odd ? 0 : 8)) >> 8); },
              [](Vec a, Vec b, Vec c) INLINE_LAMBDA { return (Vec)((Ints)c + (Ints)pair_dot(a, b)); });
        }
      }
    }
    tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA {
      const Bits both = (Bits)load(weights + v / 2 * panel_bytes + 2 * kSteps * sizeof(Vec));
      const Vec scale = (Vec)(v % 2 ? both & 0xffff0000u : both << 16) * input[(row + 1) * kWords - 2];
      totals[4 * row + v] = fma(__builtin_convertvector((Ints)sum, Vec), scale, totals[4 * row + v]);
    });
    weights += kInt8BlockBytes, input += Rows * kWords;
  }
  shared = prefetcher;
}

}  // namespace
}  // namespace infer
