// Restoring the bf16 weights of a compact matrix, to the last bit.
#pragma once

#include "vec.h"

namespace infer {
namespace {

constexpr Index kPlainBlockBytes = kBlockInputs * sizeof(Vec), kCompactBlockBytes = kPlainBlockBytes / 4 * 3;

// A block's weights, a step of two vectors at a time.
class CompactBlock {
 public:
  CompactBlock() = default;

  INLINE CompactBlock(const Matrix& matrix, Index block) : data(matrix.data + block * kCompactBlockBytes) {
    const uint8_t* entries = matrix.tables + block * kTableBytes;
    __builtin_prefetch(entries + 4 * kCacheLine);
    table = load_table(entries);
    spill = entries[0] > entries[1] ? matrix.spills + block * kPlainBlockBytes / 4 : nullptr;
  }

  INLINE void restore(Index step, Vec& first, Vec& second) const {
    const Index four = step / 2, shift = step % 2 * 4;
    const Bits codes = (Bits)load(data + (3 * four + 2) * sizeof(Vec)) >> shift & 0x0f0f0f0fu;
    Vec high = look_up(table, (Vec)codes);
    if (__builtin_expect(spill != nullptr, false)) {
      high = (Vec)(codes | ((Bits)load(spill + four * sizeof(Vec)) << (4 - shift) & 0xf0f0f0f0u));
    }
    const Vec low = load(data + (3 * four + step % 2) * sizeof(Vec));
    first = interleave_first(low, high), second = interleave_second(low, high);
  }

 private:
  const char* data;
  const uint8_t* spill;
  Vec table;
};

void restore_block(const Matrix& matrix, Index block, char* to) {
  const CompactBlock compact(matrix, block);
  UNROLL for (Index step = 0; step < kBlockInputs / 2; step++) {
    Vec pair[2];
    compact.restore(step, pair[0], pair[1]);
    __builtin_memcpy(to + step * sizeof pair, pair, sizeof pair);
  }
}

}  // namespace
}  // namespace infer
