// Work on one row at a time: norms, rotation, and the passes over logits.
#pragma once

#include "vec.h"

namespace infer {
namespace {

void normalise(const float* from, Index width, const Norm& norm, float* to) {
  const Index padded = whole_lanes(width);
  float mean = 0;
  if (norm.centered) mean = sum_over(0, padded, [&](Index at) { return load_within(from, at, width, 0); }) / width;
  const float squares = sum_over(0, padded, [&](Index at) {
    const Vec deviation = load_within(from, at, width, mean) - mean;
    return deviation * deviation;
  });
  const float scale = 1 / __builtin_sqrtf(squares / width + norm.epsilon);
  for (Index at = 0; at < width; at++) to[at] = (from[at] - mean) * scale * norm.weight[at];
  if (norm.bias) {
    for (Index at = 0; at < width; at++) to[at] += norm.bias[at];
  }
}

void rotate(float* head, Index width, const float* angles) {
  const Index half = width / 2;
  float* __restrict low = head, * __restrict high = head + half;
  for (Index at = 0; at < half; at++) {
    const float x = low[at], y = high[at], cosine = angles[at], sine = angles[half + at];
    low[at] = x * cosine - y * sine;
    high[at] = y * cosine + x * sine;
  }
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

float maximum(const float* values, Index count) {
  Vec largest = splat(-kInfinity), not_a_number = {};
  for (Index at = 0; at < count; at += kLanes) {
    const Vec value = load_within(values, at, count, -kInfinity);
    largest = larger(value, largest);
    not_a_number = (Vec)((Bits)not_a_number | (Bits)(value != value));
  }
  for (Index lane = 0; lane < kLanes; lane++) {
    if (((Bits)not_a_number)[lane]) return __builtin_nanf("");
  }
  return largest_lane(largest);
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
