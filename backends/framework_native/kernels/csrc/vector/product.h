// Rows times packed weights, with the bias, activation, gate and residual applied on the way out.
#pragma once

#include "low_rank.h"
#include "rows.h"
#include "tile.h"

namespace infer {
namespace {

enum class Format { f32, f16, bf16, bf16_dot };

// A tile reads this much of a panel in one step.
template <Format F>
constexpr Index kStepBytes = F == Format::f16 ? sizeof(Vec) : 2 * sizeof(Vec);

// A tile's inputs lie in one stream, as a cache line of each of its rows in turn, so every offset is a constant.
constexpr Index kLineWords = kCacheLine / sizeof(float);

void fill_band(const Band& band, const float* rows, Index stride, Index width, const Norm& norm) {
  const Index padded = band.padded_inputs;
  const Precision precision = band.precision;
  float* const normed = band.data + band.rows * padded;
  split_into_tiles(band.rows, [&](Index height, Index first) INLINE_LAMBDA {
    for (Index row = 0; row < height; row++) {
      const float* from = rows + (first + row) * stride;
      if (norm.weight) normalise(from, width, norm, normed), from = normed;
      float* const to = band.data + first * padded + row * kLineWords;
      const auto place = [&](size_t word) { return to + word / kLineWords * height * kLineWords + word % kLineWords; };
      for (Index at = 0; at < padded; at += kLanes) {
        const Vec value = load_within(from, at, width, 0);
        if (precision == Precision::f32) {
          store(place(at), value);
        } else if (precision == Precision::bf16_rounded) {
          store(place(at), (Vec)round_to_bf16((Bits)value));
        } else {
          const HalfBits packed = __builtin_convertvector(round_to_bf16((Bits)value) >> 16, HalfBits);
          __builtin_memcpy(place(at / 2), &packed, sizeof packed);
        }
      }
    }
  });
}

// Asks for weights ahead of their use, at the pace that they are used.
struct Prefetcher {
  const char* next;
  Index pace;
};

// How far ahead a lone tile prefetches. Further, into the next strip, measured slower than not prefetching at all.
constexpr Index kStreamAhead = 768;

// The two bf16 weights in each 32-bit word, widened.
INLINE Vec load_high_bf16(const char* words) { return (Vec)((Bits)load(words) & 0xffff0000u); }
INLINE Vec load_low_bf16(const char* words) {
  // On AVX2 a shift competes with the multiply-adds and a mask does not. Wider loads would all straddle cache lines.
  return kLanes == 8 ? load_high_bf16(words - 2) : (Vec)((Bits)load(words) << 16);
}

template <Activation A>
INLINE Vec activate(Vec x) {
  if constexpr (A == Activation::silu) return x / (1.0f + exp(-x));
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  if constexpr (A == Activation::gelu_tanh) return x / (1.0f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
  if constexpr (A == Activation::relu) return larger(Vec{}, x);
  return x;
}

template <Activation A>
void finish_strip(const ProductTask& task, const StripSums& sums) {
  const float *bias = task.matrix->bias, *residual = task.residual;
  const bool gated = task.matrix->gated;
  const Index rows = task.band.rows, stride = task.output_stride, first_column = task.strip * 4 * kLanes;
  float* const output = task.output;
  for (Index row = 0; row < rows; row++) {
    const auto sum = [&](int v) INLINE_LAMBDA {
      return bias ? sums[row][v] + load(bias + first_column + v * kLanes) : sums[row][v];
    };
    const auto put = [&](Index column, Vec value) INLINE_LAMBDA {
      const Index at = row * stride + column;
      store(output + at, residual ? value + load(residual + at) : value);
    };
    if (gated) {
      UNROLL for (int v = 0; v < 2; v++) put(first_column / 2 + v * kLanes, activate<A>(sum(2 * v)) * sum(2 * v + 1));
    } else {
      UNROLL for (int v = 0; v < 4; v++) put(first_column + v * kLanes, activate<A>(sum(v)));
    }
  }
}

template <Format F, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const ProductTask& task, Index first_row, Index first_panel,
                                             Prefetcher& prefetcher, StripSums& sums) {
  const Index inputs = task.band.padded_inputs, panel_bytes = task.matrix->panel_bytes;
  const char* weights = task.matrix->data + first_panel * panel_bytes;
  const float* input = task.band.data + first_row * inputs;

  // Another core may hold the lines that the strip ends by reading and writing; they arrive while this runs.
  const Index first_output = first_row * task.output_stride + first_panel * kLanes * (task.matrix->gated ? 1 : 2);
  UNROLL for (Index row = 0; row < Rows; row++) {
    __builtin_prefetch(task.output + first_output + row * task.output_stride, 1);
    if (task.residual) __builtin_prefetch(task.residual + first_output + row * task.output_stride);
  }

  Tile<Rows, 2 * Panels> tile;
  const char* ahead = prefetcher.next;
  const Index pace = prefetcher.pace;
  constexpr Index kStepWords = F == Format::bf16 ? 2 : 1, kSteps = kLineWords / kStepWords;
  for (Index lines = inputs / kLineWords / (F == Format::bf16_dot ? 2 : 1); lines > 0; lines--) {
    UNROLL for (Index step = 0; step < kSteps; step++) {
      UNROLL for (Index panel = 0; panel < Panels; panel++) {
        UNROLL for (Index at = 0; at < kStepBytes<F>; at += kCacheLine) {
          __builtin_prefetch(ahead + panel * panel_bytes + at, 0, Panels == 1 ? 2 : 3);
        }
      }
      ahead += pace;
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
        tile.step(word, kLineWords, whole, [](auto a, auto b, auto c) INLINE_LAMBDA { return bf16_dot(a, b, c); });
      }
    }
    weights += kSteps * kStepBytes<F>, input += Rows * kLineWords;
  }
  prefetcher.next = ahead;
  tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { sums[first_row + row][first_panel % 2 * 2 + v] = sum; });
}

template <Format F>
void multiply_strip(const ProductTask& task, StripSums& sums) {
  const Matrix& matrix = *task.matrix;
  const Index rows = task.band.rows, first_panel = 2 * task.strip;
  if (rows <= kWideTileRows) {
    Prefetcher prefetcher{matrix.data + first_panel * matrix.panel_bytes + kStreamAhead, kStepBytes<F>};
    return with_height<kWideTileRows>(
        rows, [&](auto height) { multiply_tile<F, height.value, 2>(task, 0, first_panel, prefetcher, sums); });
  }
  const Index tiles = tile_count(rows);
  for (Index panel = first_panel; panel < first_panel + 2; panel++) {
    // Several tiles share the fetching of the next panel, so that memory is busy all the time they are.
    const Index distance = tiles == 1 ? kStreamAhead : matrix.panel_bytes;
    Prefetcher prefetcher{matrix.data + panel * matrix.panel_bytes + distance, (kStepBytes<F> + tiles - 1) / tiles};
    for_each_tile(rows, [&](auto height, Index first_row) {
      multiply_tile<F, height.value, 1>(task, first_row, panel, prefetcher, sums);
    });
  }
}

void product(const ProductTask& task) {
  // In the order of Storage, and of Activation.
  constexpr decltype(&multiply_strip<Format::f32>) by_storage[] = {
      multiply_strip<Format::f32>, multiply_strip<Format::f16>, multiply_strip<Format::bf16>};
  constexpr decltype(&finish_strip<Activation::none>) by_activation[] = {
      finish_strip<Activation::none>, finish_strip<Activation::silu>, finish_strip<Activation::gelu_tanh>,
      finish_strip<Activation::relu>};

  StripSums sums;
  prefetch_up(task);
  if (task.band.precision == Precision::bf16_dot) {
    multiply_strip<kHasBf16Dot ? Format::bf16_dot : Format::bf16>(task, sums);
  } else {
    by_storage[int(task.matrix->storage)](task, sums);
  }
  if (task.adapters) expand(task, sums);
  by_activation[int(task.activation)](task, sums);
}

}  // namespace
}  // namespace infer
