// The inner loops of a recurrent layer, and sigmoid gates.
#pragma once

#include "rows.h"

namespace infer {
namespace {

INLINE Vec sigmoid_of(Vec x) { return 1.0f / (1.0f + exp(-x)); }
INLINE float sigmoid_of(float x) { return sigmoid_of(splat(x))[0]; }
INLINE Vec multiply_add(float a, Vec b, Vec c) { return fma(splat(a), b, c); }
INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// max(x, 0) + log(1 + small), and that logarithm is 2 * atanh(small / (2 + small)).
INLINE Vec softplus(Vec x) {
  const Vec small = exp(smaller(-x, x)), ratio = small / (2.0f + small), square = ratio * ratio;
  Vec series = splat(1.0f / 15);
  UNROLL for (int n = 13; n > 0; n -= 2) series = fma(series, square, splat(1.0f / n));
  return larger(Vec{}, x) + 2.0f * ratio * series;
}

void gate(const float* from, const float* gates, Index count, bool one_gate, float* to) {
  if (one_gate) return scale(from, count, sigmoid_of(*gates), to);
  for_each_lane(count, [&](Index at, auto kind) INLINE_LAMBDA {
    store(to + at, load_like(kind, from + at) * sigmoid_of(load_like(kind, gates + at)));
  });
}

void convolve_silu(const ConvTask& task) {
  for_each_lane(task.count, [task](Index at, auto kind) INLINE_LAMBDA {
    auto next = load_like(kind, task.input + at);
    auto sum = next * load_like(kind, task.weights + task.earlier * task.channels + at);
    for (Index tap = task.earlier - 1; tap >= 0; tap--) {
      const auto held = load_like(kind, task.history + tap * task.count + at);
      store(task.history + tap * task.count + at, next);
      sum += held * load_like(kind, task.weights + tap * task.channels + at);
      next = held;
    }
    if (task.bias) sum += load_like(kind, task.bias + at);
    store(task.output + at, sum);
  });
  // Apart, so that several vectors' long chains overlap.
  Index at = 0;
  for (; at + 4 * kLanes <= task.count; at += 4 * kLanes) {
    float* const sums = task.output + at;
    Vec powers[4];
    UNROLL for (int v = 0; v < 4; v++) powers[v] = -load(sums + v * kLanes);
    exp_each(powers);
    UNROLL for (int v = 0; v < 4; v++) store(sums + v * kLanes, load(sums + v * kLanes) * (1.0f / (1.0f + powers[v])));
  }
  for_each_lane(task.count - at, [rest = task.output + at](Index place, auto kind) INLINE_LAMBDA {
    store(rest + place, load_like(kind, rest + place) * sigmoid_of(load_like(kind, rest + place)));
  });
}

INLINE void to_length(const float* from, Index count, float length, float* to) {
  const float squares = sum_over(0, whole_lanes(count), [&](Index at) INLINE_LAMBDA {
    const Vec value = load_within(from, at, count, 0);
    return value * value;
  });
  scale(from, count, length / __builtin_sqrtf(squares + 1e-6f), to);
}

// Takes N Values' worth of a state's columns through the task's tokens. They lie together, as [key_dim][N], so they
// stay in the first-level cache. Each lane is a column, and its sums run in key order on every instruction set.
template <class Value, int N>
INLINE void scan_columns(const ScanTask& task, Index first, const float* decays, const float* rates) {
  constexpr Index kWidth = sizeof(Value) / sizeof(float), kRow = N * kWidth;
  const Index key_dim = task.key_dim, place = first * key_dim;
  for (Index token = 0; token < task.tokens; token++) {
    const float *query = task.staged + 2 * token * key_dim, *key = query + key_dim;
    const float *values = task.values + token * task.stride + first, *from = task.states[token] + place;
    float* const to = task.states[token + 1] + place;
    const float decay = decays[token];
    // A decode waits on memory, so the next columns are fetched meanwhile.
    const float* const ahead = token ? from : from + key_dim * kRow;

    Value change[N], sums[N];
    UNROLL for (int v = 0; v < N; v++) sums[v] = Value{};
    for (Index at = 0; task.betas && at < key_dim; at++) {
      __builtin_prefetch(ahead + at * kRow / 2);
      UNROLL for (int v = 0; v < N; v++) {
        sums[v] = multiply_add(key[at], load_like(Value{}, from + at * kRow + v * kWidth), sums[v]);
      }
    }
    UNROLL for (int v = 0; v < N; v++) {
      const Value value = load_like(Value{}, values + v * kWidth);
      change[v] = (value - sums[v] * decay) * rates[token];
      sums[v] = value * task.skip;
    }
    for (Index at = 0; at < key_dim; at++) {
      const float own_key = key[at], own_query = query[at];
      __builtin_prefetch(ahead + (key_dim + at) * kRow / 2);
      UNROLL for (int v = 0; v < N; v++) {
        const Value state = multiply_add(own_key, change[v], load_like(Value{}, from + at * kRow + v * kWidth) * decay);
        store(to + at * kRow + v * kWidth, state);
        sums[v] = multiply_add(own_query, state, sums[v]);
      }
    }
    UNROLL for (int v = 0; v < N; v++) store(task.output + token * task.output_stride + first + v * kWidth, sums[v]);
  }
}

void scan(const ScanTask& task) {
  float decays[kScanTokens] = {}, rates[kScanTokens] = {};
  for (Index token = 0; token < task.tokens; token++) {
    const Index row = token * task.stride, key_dim = task.key_dim;
    float* const staged = task.staged + 2 * token * key_dim;
    decays[token] = task.steps[row];
    if (task.betas) {
      rates[token] = task.betas[row];
      to_length(task.queries + row, key_dim, 1 / __builtin_sqrtf(key_dim), staged);
      to_length(task.keys + row, key_dim, 1, staged + key_dim);
    } else {
      scale(task.queries + row, key_dim, 1, staged), scale(task.keys + row, key_dim, 1, staged + key_dim);
    }
  }
  for (Index at = 0; at < task.tokens; at += kLanes) {
    const Vec step = softplus(load(decays + at) + task.step_bias);
    store(decays + at, exp(-exp(splat(task.log_decay_rate)) * step));
    store(rates + at, task.betas ? sigmoid_of(load(rates + at)) : step);
  }

  Index first = 0;
  for (; first + 4 * kLanes <= task.value_dim; first += 4 * kLanes) scan_columns<Vec, 4>(task, first, decays, rates);
  for (; first + kLanes <= task.value_dim; first += kLanes) scan_columns<Vec, 1>(task, first, decays, rates);
  for (; first < task.value_dim; first++) scan_columns<float, 1>(task, first, decays, rates);

  for (Index token = 0; token < task.tokens; token++) {
    float* const output = task.output + token * task.output_stride;
    const float* const gates = task.gates + token * task.stride;
    if (task.norm.weight) normalise(output, task.value_dim, task.norm, output);
    for_each_lane(task.value_dim, [&](Index at, auto kind) INLINE_LAMBDA {
      const auto own = load_like(kind, gates + at);
      store(output + at, load_like(kind, output + at) * (own * sigmoid_of(own)));
    });
  }
}

}  // namespace
}  // namespace infer
