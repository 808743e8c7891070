#include "weight_blocks.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace infer {
namespace {

float widen_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float widen_f16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float special = fraction ? NAN : INFINITY;
  const float unit = std::bit_cast<float>((std::max(exponent, 1) - 25 + 127) << 23);
  return (bits >> 15 ? -1 : 1) * (exponent == 31 ? special : float(exponent ? fraction + 1024 : fraction) * unit);
}

// Calls put(at, first, second) for each byte of the nibbles' vector, with the two weights that it stands for.
// The order is the one that interleaving within 16 bytes undoes.
template <class Put>
void for_each_pair(const uint16_t* four_vectors, Index lanes, Put put) {
  for (Index at = 0; at < 4 * lanes; at += 8) {
    const uint16_t* run = four_vectors + at / 8 % 2 * 2 * lanes + at / 16 * 8;
    for (Index each = 0; each < 8; each++) put(at + each, run[each], run[4 * lanes + each]);
  }
}

}  // namespace

void widen(const void* values, Storage storage, Index first, Index stride, Index count, float* to) {
  const auto each = [&](const auto* from, auto convert) {
    for (Index at = 0; at < count; at++) to[at] = convert(from[first + at * stride]);
  };
  if (storage == Storage::f32) return each(static_cast<const float*>(values), [](float value) { return value; });
  if (storage == Storage::f16) return each(static_cast<const uint16_t*>(values), widen_f16);
  each(static_cast<const uint16_t*>(values), [](uint16_t bits) { return widen_bf16(bits); });
}

void compact_block(const Isa& isa, const uint16_t* plain, const Matrix& matrix, Index block) {
  const Index lanes = isa.lanes, vector = 4 * lanes;
  bool seen[256] = {};
  for (Index at = 0; at < kBlockInputs * 2 * lanes; at++) seen[plain[at] >> 8] = true;
  uint8_t distinct[256], codes[256];
  Index count = 0;
  for (int high = 0; high < 256; high++) codes[high] = count, distinct[count] = high, count += seen[high];

  uint8_t* const table = matrix.tables + block * kTableBytes;
  const bool spills = count > kTableBytes;
  for (Index code = 0; code < kTableBytes; code++) table[code] = distinct[std::min(code, count - 1)];
  if (spills) {
    std::swap(table[0], table[1]);
    for (int high = 0; high < 256; high++) codes[high] = high & 15;
  }
  for (Index four = 0; four < kBlockInputs / 4; four++, plain += 2 * vector) {
    const Index number = block * kBlockInputs / 4 + four;
    uint8_t* __restrict const to = reinterpret_cast<uint8_t*>(matrix.data) + number * 3 * vector;
    for_each_pair(plain, lanes, [&](Index at, uint16_t a, uint16_t b) { to[at] = a, to[vector + at] = b; });
    for_each_pair(plain, lanes,
                  [&](Index at, uint16_t a, uint16_t b) { to[2 * vector + at] = codes[a >> 8] | codes[b >> 8] << 4; });
    if (!spills) continue;
    uint8_t* const spill = matrix.spills + number * vector;
    for_each_pair(plain, lanes, [&](Index at, uint16_t a, uint16_t b) { spill[at] = a >> 12 | b >> 12 << 4; });
  }
}

}  // namespace infer
