// What both forms of attention know about a span: what each token sees of it, and where that lies in the cache.
#pragma once

#include "tile.h"

namespace infer {
namespace {

// Positions, counted from the span's start.
struct Range {
  Index first, last;
};

INLINE Range visible_to_token(const SpanTask& task, Index token) {
  const Index end = task.first_position + token + 1 - task.span * kSpan;
  const Index last = most(end, task.seen_until - task.span * kSpan);
  return {task.window ? least(most(end - task.window, 0), kSpan) : 0, least(most(last, 0), kSpan)};
}

// Where the keys and values that a task can see lie.
template <class Entry>
struct SpanEntries {
  // Up to a vector of neighbouring keys in one block.
  struct Run {
    const Entry* keys;
    Index at;
  };
  static constexpr Index kSpareRuns = 3;  // repeats of the last run, to fill a tile

  Run runs[kSpan + kSpareRuns];
  Index run_count = 0, key_stride;
  const Entry* values[kSpan];

  explicit SpanEntries(const SpanTask& task) : key_stride(task.cache.block_size) {
    const Index head_dim = task.cache.head_dim, block_size = task.cache.block_size;
    const Index last = visible_to_token(task, task.tokens - 1).last;
    for (Index at = visible_to_token(task, 0).first; at < last;) {
      const uint32_t position = task.span * kSpan + at;
      const Index offset = position % uint32_t(block_size), count = least(block_size - offset, last - at);
      const Index block = task.blocks[position / uint32_t(block_size)];
      const Entry* keys = (const Entry*)(task.cache.data + block * task.cache.unit_bytes);
      const Index together = task.cache.paired ? 2 : 1;
      for (Index i = 0; i < count; i += kLanes) runs[run_count++] = {keys + (offset + i) * together, at + i};
      const Index stride = task.latent ? 2 * head_dim : head_dim;
      const Entry* first_value = keys + (task.latent ? 0 : block_size * head_dim) + offset * stride;
      for (Index i = 0; i < count; i++) values[at + i] = first_value + i * stride;
      at += count;
    }
    for (Index spare = 0; spare < kSpareRuns; spare++) runs[run_count + spare] = runs[run_count - 1];
  }
};

// Asks for the blocks of later spans, at the pace that this one's are used.
class Lookahead {
 public:
  Lookahead(const SpanTask& task, Index entry_bytes)
      : heads(task.ahead), end(task.ahead_end), size(2 * task.cache.block_size * task.cache.head_dim * entry_bytes) {}

  template <Index Bytes>
  INLINE void fetch() {
    if (heads == end) return;
    UNROLL for (Index line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(*heads + at + line);
    if ((at += Bytes) >= size) heads++, at = 0;
  }

 private:
  const char *const *heads, *const *end;
  Index size, at = 0;
};

// Few rows mean a decode step. Wide tiles then keep the multipliers from waiting on each other.
template <int Rows>
constexpr int kVecs = Rows <= kTileRows / 2 ? 4 : 2;
constexpr Index kSteps = 4;  // between two looks ahead

}  // namespace
}  // namespace infer
