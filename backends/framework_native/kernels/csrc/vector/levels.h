// Turning a superblock's codes into the words that a dot product takes, and its factors into floats.
#pragma once

#include "../quantised_layout.h"
#include "vec.h"

namespace infer {
namespace {

// What multiplies a word of inputs by a word of levels. A word with two has a quad's even ones, or its odd ones.
// Processors with no dot product of quads take pairs, except for 4-bit integers: a run of those has room in 16 bits.
enum class Dot { f32, bf16, pairs, quads, nibbles };

template <Dot D>
constexpr bool kIsInteger = D >= Dot::pairs;
template <Dot D>
constexpr int kQuadWords = D == Dot::f32 ? 4 : (D >= Dot::quads ? 1 : 2);
template <Dot D>
constexpr int kLineSteps = kLineInputs / 4 * kQuadWords<D>;

// Levels come out too large by this, where that saves instructions. A run's sum starts as much lower.
constexpr int excess(Dot dot, Codes codes) {
  const bool is_narrow = codes < Codes::int8;
  if (dot == Dot::f32) return codes <= Codes::int8 ? 1 << kCodeBits[int(codes)] : 0;
  if (dot == Dot::bf16) return is_narrow ? 128 : 0;
  return dot == Dot::quads && !is_narrow ? kQuadOffset - 128 : 0;
}

INLINE Bits shifted(Bits bits, int left) { return left >= 0 ? bits << left : bits >> -left; }
INLINE Bits blend(uint32_t mask, Bits where_set, Bits elsewhere) {
  return ((where_set ^ elsewhere) & mask) ^ elsewhere;
}

// Four codes to a word, from bit `lowest` of each byte. The other bits mean nothing.
struct Quad {
  Bits bytes;
  int lowest;

  // With the code of `byte` at `bit`.
  INLINE Bits moved(int byte, int bit) const { return shifted(bytes, bit - 8 * byte - lowest); }
};

// Read with an exponent of zero as with any other, a subnormal number is too large. No float is ever subnormal here.
INLINE Vec widen_e4m3(Bits top_byte) {
  const Vec size = (Vec)((top_byte >> 4 & 0x07f00000u) + (120u << 23));
  return (Vec)((Bits)smaller(size, fma(size, splat(2), splat(-0x1p-6f))) | (top_byte & 0x80000000u));
}

template <Dot D, Codes C>
class Levels {
 public:
  INLINE Levels(const Quantisation& quantisation, const Superblock& places, const char* superblock)
      : quantisation(quantisation), codes(superblock + places.codes), high_bits(superblock + places.high_bits) {}

  // Of the panel's first or second vector.
  INLINE Quad quad(size_t line, int number, int v) const {
    if constexpr (kBits == 8) return {at(codes, 8 * line + 2 * number + v), 0};
    const Quad low = {at(codes, 4 * line + number / 2 * 2 + v), number % 2 * 4};
    if constexpr (kBits == 4) return low;
    const Bits high = kBits == 6 ? at(high_bits, 2 * line + v) : at(high_bits, line / 2 * 2 + v) >> (line % 2 * 4);
    return {blend(0x0f0f0f0f, low.moved(0, 0), shifted(high, 4 - number * (kBits - 4))), 0};
  }

  INLINE Vec word(Quad quad, int number) const {
    if constexpr (D == Dot::f32) return as_float(quad, number);
    if constexpr (D == Dot::bf16) return as_bf16(quad, number);
    if constexpr (C == Codes::table) {
      quad = {(Bits)look_up(load_table(quantisation.integer_levels), (Vec)(quad.moved(0, 0) & 0x0f0f0f0fu)), 0};
    }
    constexpr uint32_t kMask = C == Codes::table ? 0xff : kCodeMask;
    if constexpr (D == Dot::pairs) return (Vec)(quad.moved(number, 0) & kMask * 0x00010001u);
    return (Vec)((quad.moved(0, 0) & kMask * 0x01010101u) ^ (excess(D, C) ? 0x80808080u : 0));
  }

 private:
  static constexpr int kBits = kCodeBits[int(C)];
  static constexpr uint32_t kCodeMask = (1 << kBits) - 1;

  static INLINE Bits at(const char* vectors, size_t number) { return (Bits)load(vectors + number * sizeof(Vec)); }

  INLINE Vec as_float(Quad quad, int byte) const {
    if constexpr (C == Codes::table) return look_up_floats(quantisation.levels, (Vec)quad.moved(byte, 0));
    if constexpr (C == Codes::e4m3) return widen_e4m3(quad.moved(byte, 24));
    return (Vec)((quad.moved(byte, 23 - kBits) & kCodeMask << (23 - kBits)) | (127u + kBits) << 23);
  }

  INLINE Vec as_bf16(Quad quad, int odd) const {
    // Generic, so that instruction sets without bf16 need no such function.
    const auto look_up = [](auto* table, Bits codes) INLINE_LAMBDA { return (Bits)look_up_halves(table, (Vec)codes); };
    if constexpr (C == Codes::table) {
      return (Vec)look_up(quantisation.bf16_levels, quad.moved(odd, 0));
    } else if constexpr (C == Codes::e4m3) {
      static constexpr uint16_t kSubnormal[32] = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
      const Bits sizes = quad.moved(odd, 0) & 0x007f007fu;
      const Shorts size = (Shorts)sizes < 8 ? (Shorts)look_up(kSubnormal, sizes) : (Shorts)((sizes << 4) + 0x3c003c00u);
      return (Vec)((Bits)size | (quad.moved(odd, 8) & 0x80008000u));
    } else if constexpr (C == Codes::int8) {
      const auto widen = [&](int byte) INLINE_LAMBDA {
        return (Bits) __builtin_convertvector((Ints)(quad.moved(byte, 0) & 0xff), Vec);
      };
      return (Vec)(widen(odd) >> 16 | widen(odd + 2));
    } else {
      return (Vec)((quad.moved(odd, 0) & kCodeMask * 0x00010001u) | 0x43004300u);
    }
  }

  const Quantisation& quantisation;
  const char *codes, *high_bits;
};

// A superblock's weights are (level - the matrix's zero) * scale - offset.
struct Factors {
  Vec scales[kMostRuns][2], offsets[kMostRuns][2];  // by group
  bool has_offsets;
};

// Calls take(group, v, factors).
template <class Take>
INLINE void read_factors(const char* superblock, const FactorPlaces& places, Index groups, Take take) {
  const auto read = [&](const auto* inner, auto widen) INLINE_LAMBDA {
    for (Index group = 0; group < groups; group++) {
      UNROLL for (int v = 0; v < 2; v++) take(group, v, widen(inner + (2 * group + v) * kLanes, v));
    }
  };
  const char* const inner = superblock + places.inner;
  if (places.storage == Storage::int8) {
    const uint16_t* halves = (const uint16_t*)(superblock + places.outer);
    const Vec outer[] = {load_f16(halves), load_f16(halves + kLanes)};
    read((const int8_t*)inner, [&](auto* from, int v) INLINE_LAMBDA { return load_int8(from) * outer[v]; });
  } else if (places.storage == Storage::f16) {
    read((const uint16_t*)inner, [](auto* from, int) INLINE_LAMBDA { return load_f16(from); });
  } else if (places.storage == Storage::bf16) {
    read((const uint16_t*)inner, [](auto* from, int) INLINE_LAMBDA { return load_bf16(from); });
  } else {
    read((const float*)inner, [](auto* from, int) INLINE_LAMBDA { return load(from); });
  }
}

INLINE void read_factors(const char* superblock, const Superblock& places, Factors& to) {
  const bool has_minima = places.minima.inner >= 0, has_zeros = places.zeros.inner >= 0;
  to.has_offsets = has_minima || has_zeros;
  read_factors(superblock, places.scales, places.groups,
               [&](Index group, int v, Vec scale) INLINE_LAMBDA { to.scales[group][v] = scale; });
  if (has_minima) {
    read_factors(superblock, places.minima, places.groups,
                 [&](Index group, int v, Vec minimum) INLINE_LAMBDA { to.offsets[group][v] = minimum; });
  }
  if (has_zeros) {
    read_factors(superblock, places.zeros, places.groups, [&](Index group, int v, Vec zero) INLINE_LAMBDA {
      to.offsets[group][v] = fma(zero, to.scales[group][v], has_minima ? to.offsets[group][v] : Vec{});
    });
  }
}

}  // namespace
}  // namespace infer
