// Vector arithmetic whose results do not depend on the vector's width.
#pragma once

#include "../isa.h"
#include ISA_HEADER

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace infer {
namespace {

typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));
typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));
typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));
typedef int8_t LaneBytes __attribute__((vector_size(sizeof(Vec) / 4)));
typedef uint16_t HalfBits __attribute__((vector_size(sizeof(Vec) / 2)));

constexpr Index kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();
// Long sums keep this many running totals on every instruction set.
constexpr Index kVirtualLanes = 16;

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a > b ? a : b; }

INLINE Vec load(const void* from) {
  Vec value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store(float* to, Vec value) { __builtin_memcpy(to, &value, sizeof value); }

// The vector at `at` of an array of `count` floats, with `fill` past its end.
INLINE Vec load_within(const float* array, Index at, Index count, float fill) {
  if (at + kLanes <= count) return load(array + at);
  float lanes[kLanes];
  for (Index lane = 0; lane < kLanes; lane++) lanes[lane] = at + lane < count ? array[at + lane] : fill;
  return load(lanes);
}

// `b` where either is NaN. The instruction sets' own max and min disagree about NaN.
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

// To nearest, ties to even; the result is in the high 16 bits. Takes one float's bits or a vector of them.
template <class Word>
INLINE Word round_to_bf16(Word bits) {
  const Word rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
  return (bits & 0x7fffffffu) > 0x7f800000u ? (bits | 0x00400000u) & 0xffff0000u : rounded;
}

// Gives 0 below -60, which keeps slow denormals out of the sums that follow.
// Several vectors go through each stage together, since one alone is a long chain that leaves the multipliers idle.
template <int N>
INLINE void exp_each(Vec (&x)[N]) {
  constexpr float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  const Vec shifter = splat(kRounder);
  Vec rest[N], shifted[N], series[N];
  UNROLL for (int v = 0; v < N; v++) rest[v] = smaller(splat(88.0f), larger(splat(-60.0f), x[v]));
  UNROLL for (int v = 0; v < N; v++) shifted[v] = fma(rest[v], splat(1.44269504f), shifter);
  UNROLL for (int v = 0; v < N; v++) {
    const Vec twos = shifted[v] - shifter;
    rest[v] = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), rest[v]));
    series[v] = splat(1.0f / 5040);
  }
  UNROLL for (float coefficient : taylor) {
    UNROLL for (int v = 0; v < N; v++) series[v] = fma(series[v], rest[v], splat(coefficient));
  }
  UNROLL for (int v = 0; v < N; v++) {
    const Vec result = series[v] * (Vec)(((Bits)shifted[v] + 127u) << 23);
    x[v] = x[v] < splat(-60.0f) ? Vec{} : result;
  }
}

INLINE Vec exp(Vec x) {
  Vec alone[] = {x};
  exp_each(alone);
  return alone[0];
}

// Combines a vector's two halves, then those of the result, down to one lane.
template <class Vector, class Combine>
INLINE auto fold_lanes(Vector value, Combine combine) {
  using Lane = decltype(+value[0]);
  if constexpr (sizeof value == 16) {
    return combine(combine(value[0], value[2]), combine(value[1], value[3]));
  } else {
    typedef Lane Half __attribute__((vector_size(sizeof(Vector) / 2)));
    Half low, high;
    __builtin_memcpy(&low, &value, sizeof low);
    __builtin_memcpy(&high, (const char*)&value + sizeof low, sizeof high);
    return fold_lanes(combine(low, high), combine);
  }
}

// A long sum, in the same order on every instruction set.
class LaneSums {
 public:
  // One by one: cleared as a block, the parts would be given a home in memory.
  INLINE LaneSums() { UNROLL for (Vec& part : parts) part = Vec{}; }

  // Vectors are numbered from a multiple of kVirtualLanes.
  INLINE void add(Index number, Vec terms) { parts[number % kParts] = in_register(parts[number % kParts] + terms); }

  INLINE float total() {
    UNROLL for (Index half = kParts / 2; half > 0; half /= 2) {
      UNROLL for (Index part = 0; part < half; part++) parts[part] += parts[part + half];
    }
    return fold_lanes(in_register(parts[0]), [](auto a, auto b) INLINE_LAMBDA { return a + b; });
  }

 private:
  static constexpr Index kParts = kVirtualLanes / kLanes;
  Vec parts[kParts];
};

// Adds term(at) for every vector in [first, last), both multiples of kVirtualLanes.
template <class Term>
INLINE float sum_over(Index first, Index last, Term term) {
  LaneSums sums;
  for (Index at = first; at < last; at += kVirtualLanes) {
    UNROLL for (Index v = 0; v < kVirtualLanes / kLanes; v++) sums.add(v, term(at + v * kLanes));
  }
  return sums.total();
}

INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Ints)load(numbers);
}

INLINE Index whole_lanes(Index count) { return (count + kVirtualLanes - 1) / kVirtualLanes * kVirtualLanes; }

// For lanes with no NaN.
template <class Vector>
INLINE auto largest_lane(Vector value) {
  return fold_lanes(value, [](auto a, auto b) INLINE_LAMBDA { return b > a ? b : a; });
}

}  // namespace
}  // namespace infer
