// Rows times packed weights, with the bias, activation, gate and residual applied on the way out.
#pragma once

#include "compact.h"
#include "low_rank.h"
#include "mixed.h"
#include "quantised.h"
#include "rows.h"
#include "strip.h"

namespace infer {
namespace {

enum class Format { f32, f16, bf16, bf16_dot };

// A tile reads this much of a panel in one step.
template <Format F>
constexpr Index kStepBytes = F == Format::f16 ? sizeof(Vec) : 2 * sizeof(Vec);

template <Precision P>
void fill_float_band(const Band& band, const float* rows, Index stride, Index width, const Norm& norm) {
  constexpr Index kInputs = P == Precision::bf16_dot ? 2 * kLineWords : kLineWords;
  const Index padded = band.matrix->padded_inputs;
  float* const normed = band.data + band.rows * padded;
  split_into_tiles(band.rows, [&](Index height, Index first) INLINE_LAMBDA {
    for (Index row = 0; row < height; row++) {
      const float* from = rows + (first + row) * stride;
      const float* const next = from + stride;
      if (norm.weight) normalise(from, width, norm, normed), from = normed;
      float* to = band.data + first * padded + row * kLineWords;
      for (Index line = 0; line < padded; line += kInputs, to += height * kLineWords) {
        const auto input = [&](Index at) INLINE_LAMBDA {
          if (at % kLineWords == 0) __builtin_prefetch(next + line + at);
          return load_within(from, line + at, width, 0);
        };
        UNROLL for (Index at = 0; at < kLineWords; at += kLanes) {
          if constexpr (P == Precision::f32) {
            store(to + at, input(at));
          } else if constexpr (P == Precision::bf16_rounded) {
            store(to + at, (Vec)round_to_bf16((Bits)input(at)));
          } else {
            store(to + at, pack_bf16(input(2 * at), input(2 * at + kLanes)));
          }
        }
      }
    }
  });
}

void fill_quantised_band(const Band& band, const float* rows, Index stride, Index width, const Norm& norm) {
  float* const normed = band.data + band.rows * band.matrix->row_words;
  for (Index row = 0; row < band.rows; row++) {
    const float* from = rows + row * stride;
    if (norm.weight) normalise(from, width, norm, normed), from = normed;
    stage_quantised_row(band, row, from, normed + band.matrix->row_words);
  }
}

void fill_band(const Band& band, const float* rows, Index stride, Index width, const Norm& norm) {
  if (band.matrix->quantisation) return fill_quantised_band(band, rows, stride, width, norm);
  if (band.matrix->pieces) {
    return for_each_piece(band,
                          [&](const Matrix&, const Band& own, Index) { fill_band(own, rows, stride, width, norm); });
  }
  // In the order of Precision.
  constexpr decltype(&fill_band) by_precision[] = {
      fill_float_band<Precision::f32>, fill_float_band<Precision::bf16_rounded>,
      fill_float_band < kHasBf16Dot ? Precision::bf16_dot : Precision::bf16_rounded > };
  by_precision[int(band.matrix->precision)](band, rows, stride, width, norm);
}

// With so few rows, two narrow vectors a row would leave the multipliers waiting on each other, so a tile takes both of
// a strip's panels. AVX-512 keeps up with memory on one panel, which streams better than two.
constexpr int kWideTileRows = kLanes == 16 ? 0 : kTileRows / 3;

// The two bf16 weights in each 32-bit word, widened.
INLINE Vec load_high_bf16(const char* words) { return (Vec)((Bits)load(words) & 0xffff0000u); }
INLINE Vec load_low_bf16(const char* words) {
  // On AVX2 a shift competes with the multiply-adds and a mask does not. Wider loads would all straddle cache lines.
  return kLanes == 8 ? load_high_bf16(words - 2) : (Vec)((Bits)load(words) << 16);
}

constexpr float kSwigluAlpha = 1.702f, kSwigluLimit = 7;

template <Activation A>
INLINE Vec activate(Vec x) {
  if constexpr (A == Activation::silu) return x / (1.0f + exp(-x));
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  if constexpr (A == Activation::gelu_tanh) return x / (1.0f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
  if constexpr (A == Activation::relu) return larger(Vec{}, x);
  if constexpr (A == Activation::relu2) return larger(Vec{}, x) * larger(Vec{}, x);
  if constexpr (A == Activation::gelu) {
    // The normal distribution's tail, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
    constexpr float coefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const Vec t = 1.0f / (1.0f + 0.2316418883f * larger(-x, x));
    Vec series = splat(1.061405429f);
    UNROLL for (float coefficient : coefficients) series = fma(series, t, splat(coefficient));
    const Vec tail = 0.5f * series * t * exp(-0.5f * x * x);
    return x * (x < Vec{} ? tail : 1.0f - tail);
  }
  if constexpr (A == Activation::clamped_swiglu) {
    const Vec gate = smaller(splat(kSwigluLimit), x);
    return gate / (1.0f + exp(-kSwigluAlpha * gate));
  }
  return x;
}

template <Activation A>
INLINE Vec activate_gated(Vec gate, Vec up) {
  if constexpr (A == Activation::clamped_swiglu) {
    up = larger(splat(-kSwigluLimit), smaller(splat(kSwigluLimit), up)) + 1.0f;
  }
  return activate<A>(gate) * up;
}

template <Activation A>
void finish_strip(const MatmulTask& task, const StripSums& sums) {
  const float *bias = task.matrix->bias, *residual = task.residual;
  const bool gated = task.matrix->gated;
  const Index rows = task.band.rows, stride = task.output_stride, first_column = task.first_panel / 2 * 4 * kLanes;
  const int first = task.first_panel % 2, last = first + task.panels;
  float* const output = task.output;
  for (Index row = 0; row < rows; row++) {
    const auto sum = [&](int v) INLINE_LAMBDA {
      return bias ? sums[row][v] + load(bias + first_column + v * kLanes) : sums[row][v];
    };
    const auto put = [&](Index column, Vec value) INLINE_LAMBDA {
      const Index at = row * stride + column;
      store(output + at, residual ? value + load(residual + at) : value);
    };
    for (int panel = first; panel < last; panel++) {
      if (gated) {
        put(first_column / 2 + panel * kLanes, activate_gated<A>(sum(2 * panel), sum(2 * panel + 1)));
      } else {
        UNROLL for (int v = 0; v < 2; v++)
            put(first_column + (2 * panel + v) * kLanes, activate<A>(sum(2 * panel + v)));
      }
    }
  }
}

// A tile's first row and panel, and its slice of the inputs.
struct TilePlace {
  Index row, panel, first_block, blocks;
};

// The lines of a row in a band, for one block of inputs.
template <Format F>
constexpr Index kBlockLines = kBlockInputs / kLineWords / (F == Format::bf16_dot ? 2 : 1);

// Goes on from the sums of the slice before, and returns the tile's inputs.
template <Format F, int Rows, int Vecs>
INLINE const float* begin_tile(Tile<Rows, Vecs>& tile, const MatmulTask& task, const TilePlace& place,
                               const StripSums& sums) {
  const Index inputs = task.matrix->padded_inputs;
  if ((place.first_block + place.blocks) * kBlockInputs == inputs) prefetch_outputs<Rows>(task, place.row, place.panel);
  if (place.first_block > 0) {
    tile.each([&](int row, int v, Vec& sum) INLINE_LAMBDA { sum = sums[place.row + row][place.panel % 2 * 2 + v]; });
  }
  return task.band.data + place.row * inputs + place.first_block * kBlockLines<F> * Rows * kLineWords;
}

template <int Rows, int Vecs>
INLINE void end_tile(Tile<Rows, Vecs>& tile, const TilePlace& place, StripSums& sums) {
  Vec* const to = &sums[place.row][place.panel % 2 * 2];
  tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { to[4 * row + v] = sum; });
}

template <Format F, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const MatmulTask& task, const TilePlace& place, const char* weights,
                                             Prefetcher& shared, StripSums& sums) {
  constexpr Index kStepWords = F == Format::bf16 ? 2 : 1, kSteps = kLineWords / kStepWords;
  const Index panel_bytes = task.matrix->panel_bytes;
  Tile<Rows, 2 * Panels> tile;
  const float* input = begin_tile<F>(tile, task, place, sums);
  Prefetcher prefetcher = shared;
  for (Index lines = place.blocks * kBlockLines<F>; lines > 0; lines--) {
    UNROLL for (Index step = 0; step < kSteps; step++) {
      // Dot products get here only as one of several tiles, which share the fetching of compact weights.
      prefetcher.step<F == Format::bf16_dot ? kCacheLine : Panels * kStepBytes<F>>();
      // Their bands are tall, and a wide one comes from the third-level cache.
      if (F == Format::bf16_dot && step < Rows) __builtin_prefetch(input + (2 * Rows + step) * kLineWords);
      const float* word = input + step * kStepWords;
      const auto column = [&](int v) INLINE_LAMBDA {
        return weights + v / 2 * panel_bytes + (2 * step + v % 2) * kStepBytes<F> / 2;
      };
      const auto whole = [&](int v) INLINE_LAMBDA { return load(column(v)); };
      if constexpr (F == Format::f32) {
        tile.step(word, kLineWords, whole);
      } else if constexpr (F == Format::f16) {
        tile.step(word, kLineWords, [&](int v) INLINE_LAMBDA { return load_f16((const uint16_t*)column(v)); });
      } else if constexpr (F == Format::bf16) {
        tile.step(word, kLineWords, [&](int v) INLINE_LAMBDA { return load_low_bf16(column(v)); });
        tile.step(word + 1, kLineWords, [&](int v) INLINE_LAMBDA { return load_high_bf16(column(v)); });
      } else {
        tile.dot_step(word, kLineWords, whole);
      }
    }
    weights += kSteps * kStepBytes<F>, input += Rows * kLineWords;
  }
  shared = prefetcher;
  end_tile(tile, place, sums);
}

// The same for the first rows and a compact matrix. It writes the restored slice to `plain`, unless that is null.
template <Format F, int Rows, int Panels>
__attribute__((noinline)) void multiply_compact_tile(const MatmulTask& task, const TilePlace& place, Vec* plain,
                                                     Prefetcher& shared, StripSums& sums) {
  const Matrix matrix = *task.matrix;
  const Index blocks = matrix.padded_inputs / kBlockInputs;
  const Index first = place.panel * blocks + place.first_block, last = first + place.blocks;
  Tile<Rows, 2 * Panels> tile;
  const float* input = begin_tile<F>(tile, task, place, sums);
  Prefetcher prefetcher = shared;
  for (Index block = first; block < last; block++) {
    CompactBlock compact[Panels];
    UNROLL for (int panel = 0; panel < Panels; panel++) compact[panel] = {matrix, block + panel * blocks};
    UNROLL for (Index step = 0; step < kBlockInputs / 2; step++) {
      if (step % 2 == 0) prefetcher.step<Panels * 3 * sizeof(Vec), 2>();
      Vec words[2 * Panels];
      UNROLL for (int panel = 0; panel < Panels; panel++) compact[panel].restore(step, words[2 * panel],
                                                                                 words[2 * panel + 1]);
      if (2 * Rows > kTileRows && plain) plain[2 * step] = words[0], plain[2 * step + 1] = words[1];
      if constexpr (F == Format::bf16_dot) {
        tile.dot_step(input + step, kLineWords, [&](int v) INLINE_LAMBDA { return words[v]; });
      } else {
        const float* word = input + 2 * step / kLineWords * Rows * kLineWords + 2 * step % kLineWords;
        tile.step(word, kLineWords, [&](int v) INLINE_LAMBDA { return (Vec)((Bits)words[v] << 16); });
        tile.step(word + 1, kLineWords, [&](int v) INLINE_LAMBDA { return (Vec)((Bits)words[v] & 0xffff0000u); });
      }
    }
    input += Rows * kLineWords * kBlockLines<F>;
    if (plain) plain += kBlockInputs;
  }
  shared = prefetcher;
  end_tile(tile, place, sums);
}

// Several tiles take a long panel a slice at a time, which stays in cache with the next one that is being fetched.
constexpr Index kSliceBlocks = 64;

// Calls multiply(rows, panels, place, prefetcher) for each tile; the first two are Constants.
// Up to WideRows rows take both of a strip's panels at once.
template <int WideRows, class Multiply>
INLINE void for_each_tile_of(const MatmulTask& task, Index step_bytes, Multiply multiply) {
  const Matrix& matrix = *task.matrix;
  const Index rows = task.band.rows, first_panel = task.first_panel, blocks = matrix.padded_inputs / kBlockInputs;
  if constexpr (WideRows > 0) {
    if (rows <= WideRows && task.panels == 2) {
      // It fetches the next strip, as one stream.
      Prefetcher prefetcher{matrix.data + (first_panel + 2) * matrix.panel_bytes, 2 * step_bytes};
      const TilePlace place = {0, first_panel, 0, blocks};
      return with_height<WideRows>(rows, [&](auto height) { multiply(height, Constant<2>{}, place, prefetcher); });
    }
  }
  const Index tiles = tile_count(rows), slices = tiles == 1 ? 1 : (blocks + kSliceBlocks - 1) / kSliceBlocks;
  const Index slice = (blocks + slices - 1) / slices;
  // Several tiles share the fetching of the next slice, so that memory is busy all the time they are.
  const Index distance = tiles == 1 ? kWeightsAhead : slice * matrix.block_bytes;
  for (Index panel = first_panel; panel < first_panel + task.panels; panel++) {
    for (Index first = 0; first < blocks; first += slice) {
      const char* const weights = matrix.data + (panel * blocks + first) * matrix.block_bytes;
      Prefetcher prefetcher{weights + distance, (step_bytes + tiles - 1) / tiles};
      for_each_tile(rows, [&](auto height, Index first_row) {
        multiply(height, Constant<1>{}, {first_row, panel, first, least(slice, blocks - first)}, prefetcher);
      });
    }
  }
}

template <Format F>
void multiply_plain(const MatmulTask& task, StripSums& sums) {
  const Matrix& matrix = *task.matrix;
  for_each_tile_of<kWideTileRows>(
      task, kStepBytes<F>, [&](auto rows, auto panels, const TilePlace& place, Prefetcher& ahead) {
        const char* weights = matrix.data + place.panel * matrix.panel_bytes + place.first_block * matrix.block_bytes;
        multiply_tile<F, rows.value, panels.value>(task, place, weights, ahead, sums);
      });
}

// A slice's first tile restores it for the others. Where there are several, each is at least half the full height.
template <Format F>
void multiply_compact(const MatmulTask& task, StripSums& sums) {
  const Band& band = task.band;
  Vec* const plain = band.rows > kTileRows ? (Vec*)(band.data + (band.rows + 1) * band.matrix->padded_inputs) : nullptr;
  // Restoring leaves registers for only one wide row.
  for_each_tile_of<(kWideTileRows > 0)>(
      task, kStepBytes<F> / 4 * 3, [&](auto rows, auto panels, const TilePlace& place, Prefetcher& ahead) {
        if (place.row == 0) return multiply_compact_tile<F, rows.value, panels.value>(task, place, plain, ahead, sums);
        if constexpr (2 * rows.value >= kTileRows)
          multiply_tile<F, rows.value, 1>(task, place, (const char*)plain, ahead, sums);
      });
}

void multiply(const MatmulTask& task, StripSums& sums) {
  constexpr Format kDot = kHasBf16Dot ? Format::bf16_dot : Format::bf16;
  const Matrix& matrix = *task.matrix;
  if (matrix.quantisation) return multiply_quantised(task, sums);
  if (matrix.pieces) return multiply_mixed(task, sums);
  if (matrix.precision == Precision::bf16_dot) return multiply_compact<kDot>(task, sums);
  if (matrix.storage == Storage::f32) return multiply_plain<Format::f32>(task, sums);
  if (matrix.storage == Storage::f16) return multiply_plain<Format::f16>(task, sums);
  multiply_compact<Format::bf16>(task, sums);
}

void matmul(const MatmulTask& task) {
  // In the order of Activation.
  constexpr decltype(&finish_strip<Activation::none>) by_activation[] = {
      finish_strip<Activation::none>,          finish_strip<Activation::silu>,  finish_strip<Activation::gelu_tanh>,
      finish_strip<Activation::relu>,          finish_strip<Activation::relu2>, finish_strip<Activation::gelu>,
      finish_strip<Activation::clamped_swiglu>};

  StripSums sums;
  prefetch_up(task);
  multiply(task, sums);
  if (task.adapters) expand(task, sums);
  by_activation[int(task.activation)](task, sums);
}

}  // namespace
}  // namespace infer
