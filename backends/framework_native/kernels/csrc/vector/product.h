// Rows times packed weights, with the bias, activation, gate and residual applied on the way out.
#pragma once

#include "tile.h"

namespace infer {
namespace {

enum class Format { f32, f16, bf16, bf16_dot };

// A tile reads this much of a panel in one step.
template <Format F>
constexpr Index kStepBytes = F == Format::f16 ? sizeof(Vec) : 2 * sizeof(Vec);
constexpr Index kCacheLine = 64;

// The weights that will be needed next, asked for at the pace that the present ones are used.
struct Prefetcher {
  const char* next;
  Index pace;

  template <Index Lines>
  INLINE void step() {
    UNROLL for (Index line = 0; line < Lines; line++) __builtin_prefetch(next + line * kCacheLine, 0, 2);
    next += pace;
  }
};

INLINE Vec activate(Vec x, Activation activation) {
  switch (activation) {
    case Activation::silu:
      return x / (1.0f + exp(-x));
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u
      return x / (1.0f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
    case Activation::relu:
      return larger(Vec{}, x);
    default:
      return x;
  }
}

// Not a template, so that the many tiles share one copy.
__attribute__((noinline)) void finish_tile(const ProductTask& task, const Vec* sums, Index first_row, Index rows,
                                           Index first_panel, Index panels) {
  const float *bias = task.matrix->bias, *residual = task.residual;
  const bool gated = task.matrix->gated;
  const Activation activation = task.activation;
  float* const output = task.output;
  const auto put = [&](Index at, Vec value)
                       INLINE_LAMBDA { store(output + at, residual ? value + load(residual + at) : value); };
  for (Index row = first_row; row < first_row + rows; row++) {
    const Index start = row * task.output_stride;
    for (Index panel = first_panel; panel < first_panel + panels; panel++) {
      Vec left = *sums++, right = *sums++;
      if (bias) {
        left += load(bias + 2 * panel * kLanes);
        right += load(bias + (2 * panel + 1) * kLanes);
      }
      if (gated) {
        put(start + panel * kLanes, activate(left, activation) * right);
      } else {
        put(start + 2 * panel * kLanes, activate(left, activation));
        put(start + (2 * panel + 1) * kLanes, activate(right, activation));
      }
    }
  }
}

template <Format F, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const ProductTask& task, Index first_row, Index first_panel,
                                             Prefetcher& shared_prefetcher) {
  const Index inputs = task.matrix->inputs, panel_bytes = task.matrix->panel_bytes, stride = task.input_stride;
  const char* weights = task.matrix->data + first_panel * panel_bytes;
  const float* input = task.input + first_row * stride;
  const auto column = [&](int v) INLINE_LAMBDA { return weights + v / 2 * panel_bytes + v % 2 * kStepBytes<F> / 2; };
  const auto whole = [&](int v) INLINE_LAMBDA { return load(column(v)); };
  const auto low_half = [&](int v) INLINE_LAMBDA { return (Vec)((Bits)whole(v) << 16); };
  const auto high_half = [&](int v) INLINE_LAMBDA { return (Vec)((Bits)whole(v) & 0xffff0000u); };

  Tile<Rows, 2 * Panels> tile;
  Prefetcher prefetcher = shared_prefetcher;
  const Index steps = F == Format::bf16 ? inputs / 2 : F == Format::bf16_dot ? (inputs + 1) / 2 : inputs;
  for (Index step = 0; step < steps; step++, weights += kStepBytes<F>) {
    prefetcher.step<(Panels * kStepBytes<F> + kCacheLine - 1) / kCacheLine>();
    if constexpr (F == Format::f32) {
      tile.step(input++, stride, whole);
    } else if constexpr (F == Format::f16) {
      tile.step(input++, stride, [&](int v) INLINE_LAMBDA { return load_f16((const uint16_t*)column(v)); });
    } else if constexpr (F == Format::bf16) {
      tile.step(input++, stride, low_half);
      // Makes the compiler load the weights again, rather than hold them in registers that it does not have.
      asm volatile("" : "+r"(weights));
      tile.step(input++, stride, high_half);
    } else {
      tile.step(input++, stride, whole, [](auto a, auto b, auto c) INLINE_LAMBDA { return bf16_dot(a, b, c); });
    }
  }
  if (F == Format::bf16 && inputs % 2) tile.step(input, stride, low_half);
  shared_prefetcher = prefetcher;

  Vec sums[Rows][2 * Panels];
  tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { sums[row][v] = sum; });
  finish_tile(task, (const Vec*)sums, first_row, Rows, first_panel, Panels);
}

template <Format F>
void multiply_strip(const ProductTask& task) {
  const Matrix& matrix = *task.matrix;
  const Index first_panel = 2 * task.strip;
  if (task.rows <= kWideTileRows) {
    Prefetcher prefetcher{matrix.data + (first_panel + 2) * matrix.panel_bytes, 2 * kStepBytes<F>};
    return with_height<kWideTileRows>(
        task.rows, [&](auto height) { multiply_tile<F, height.value, 2>(task, 0, first_panel, prefetcher); });
  }
  const Index tiles = tile_count(task.rows);
  for (Index panel = first_panel; panel < first_panel + 2; panel++) {
    Prefetcher prefetcher{matrix.data + (panel + 1) * matrix.panel_bytes, (kStepBytes<F> + tiles - 1) / tiles};
    for_each_tile(task.rows, [&](auto height, Index first_row) {
      multiply_tile<F, height.value, 1>(task, first_row, panel, prefetcher);
    });
  }
}

void product(const ProductTask& task) {
  constexpr Format dot = kHasBf16Dot ? Format::bf16_dot : Format::bf16;
  if (task.precision == Precision::bf16_dot) return multiply_strip<dot>(task);
  switch (task.matrix->storage) {
    case Storage::f32:
      return multiply_strip<Format::f32>(task);
    case Storage::f16:
      return multiply_strip<Format::f16>(task);
    case Storage::bf16:
      return multiply_strip<Format::bf16>(task);
  }
}

}  // namespace
}  // namespace infer
