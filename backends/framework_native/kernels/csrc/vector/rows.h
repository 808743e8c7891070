// Work on one row at a time: norms, rotation, convolution, and the passes over logits.
#pragma once

#include "vec.h"

namespace infer {
namespace {

// Calls work(at, Vec) for each whole vector of `count` floats, then work(at, float) for each that is left.
// A compiler's own vector loops spend longer choosing a path than a short row takes.
template <class Work>
INLINE void for_each_lane(Index count, Work work) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) work(at, Vec{});
  for (; at < count; at++) work(at, 0.0f);
}

template <class Value>
INLINE Value load_like(Value value, const float* from) {
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store(float* to, float value) { *to = value; }

void normalise(const float* from, Index width, const Norm& norm, float* to) {
  const Index padded = whole_lanes(width);
  float mean = 0;
  if (norm.centered) {
    mean = sum_over(0, padded, [&](Index at) INLINE_LAMBDA { return load_within(from, at, width, 0); }) / width;
  }
  const float squares = sum_over(0, padded, [&](Index at) INLINE_LAMBDA {
    const Vec deviation = load_within(from, at, width, mean) - mean;
    return deviation * deviation;
  });
  const float scale = 1 / __builtin_sqrtf(squares / width + norm.epsilon), *weight = norm.weight, *bias = norm.bias;
  for_each_lane(width, [&](Index at, auto kind) INLINE_LAMBDA {
    const auto scaled = (load_like(kind, from + at) - mean) * scale * load_like(kind, weight + at);
    store(to + at, bias ? scaled + load_like(kind, bias + at) : scaled);
  });
}

void rotate(float* heads, Index count, Index head_dim, Index width, const float* angles) {
  const Index half = width / 2;
  for_each_lane(half, [&](Index at, auto kind) INLINE_LAMBDA {
    const auto cosine = load_like(kind, angles + at), sine = load_like(kind, angles + half + at);
    for (float* low = heads + at; low < heads + count * head_dim; low += head_dim) {
      const auto x = load_like(kind, low), y = load_like(kind, low + half);
      store(low, x * cosine - y * sine), store(low + half, y * cosine + x * sine);
    }
  });
}

void scale(const float* from, Index count, float factor, float* to) {
  for_each_lane(count, [&](Index at, auto kind) INLINE_LAMBDA { store(to + at, load_like(kind, from + at) * factor); });
}

void multiply_each(const float* from, const float* factors, Index count, float* to) {
  for_each_lane(count, [&](Index at, auto kind) INLINE_LAMBDA {
    store(to + at, load_like(kind, from + at) * load_like(kind, factors + at));
  });
}

void cap(const float* from, Index count, float limit, float* to) {
  for (Index at = 0; at < count; at += kLanes) {
    const Vec x = load(from + at) / limit, size = larger(-x, x), square = x * x;
    const Vec decay = exp(-2.0f * size), large = (1.0f - decay) / (1.0f + decay);
    // Near zero that difference would lose its digits, and the limit would magnify the loss.
    constexpr float taylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
    Vec series = splat(62.0f / 2835);
    UNROLL for (float coefficient : taylor) series = fma(series, square, splat(coefficient));
    store(to + at, limit * (size < splat(0.3f) ? x * series : (x < Vec{} ? -large : large)));
  }
}

void convolve(const ConvTask& task) {
  for_each_lane(task.count, [task](Index at, auto kind) INLINE_LAMBDA {
    auto next = load_like(kind, task.input + at) * load_like(kind, task.input + 2 * task.channels + at);
    auto sum = next * load_like(kind, task.weights + task.earlier * task.channels + at);
    for (Index tap = task.earlier - 1; tap >= 0; tap--) {
      const auto held = load_like(kind, task.history + tap * task.count + at);
      store(task.history + tap * task.count + at, next);
      sum += held * load_like(kind, task.weights + tap * task.channels + at);
      next = held;
    }
    if (task.bias) sum += load_like(kind, task.bias + at);
    store(task.output + at, sum * load_like(kind, task.input + task.channels + at));
  });
}

float maximum(const float* values, Index count) {
  Vec largest[] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
  Ints not_a_number = {};
  for (Index at = 0; at < count; at += 4 * kLanes) {
    UNROLL for (Index v = 0; v < 4; v++) {
      const Vec value = load_within(values, at + v * kLanes, count, -kInfinity);
      largest[v] = in_register(larger(value, largest[v]));
      not_a_number |= value != value;
    }
  }
  if (fold_lanes(not_a_number, [](auto a, auto b) INLINE_LAMBDA { return a | b; })) return __builtin_nanf("");
  return largest_lane(larger(larger(largest[0], largest[1]), larger(largest[2], largest[3])));
}

Index find_at_least(const float* values, Index count, float bar, int32_t* places) {
  Index found = 0;
  for (Index at = 0; at < count; at += kLanes) {
    uint32_t lanes = lanes_at_least(load_within(values, at, count, __builtin_nanf("")), splat(bar));
    for (; lanes; lanes &= lanes - 1) places[found++] = at + __builtin_ctz(lanes);
  }
  return found;
}

double exponentiate(const float* values, Index count, float shift, float divisor, float* weights) {
  // Short float sums, added in double: one long float sum would drop the vocabulary's many tiny weights.
  constexpr Index kPiece = 256;
  double total = 0;
  for (Index first = 0; first < count; first += kPiece) {
    total += sum_over(first, least(first + kPiece, whole_lanes(count)), [&](Index at) {
      const Vec weight = exp((load_within(values, at, count, -kInfinity) - shift) / divisor);
      store(weights + at, weight);
      return weight;
    });
  }
  return total;
}

}  // namespace
}  // namespace infer
