// Attention over one span of the block cache, and the writes that fill the cache.
//
// Loads may run past the positions or dimensions in use. Those lanes are never read back, so stale blocks are harmless.
#pragma once

#include "rows.h"
#include "tile.h"

namespace infer {
namespace {

// A cache entry is a float, or a uint16_t holding a bf16.
INLINE Vec load_entries(const float* from) { return load(from); }
INLINE Vec load_entries(const uint16_t* from) { return load_bf16(from); }
INLINE void store_entry(float* to, float value) { *to = value; }
INLINE void store_entry(uint16_t* to, float value) {
  uint32_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  *to = round_to_bf16(bits) >> 16;
}

template <class Entry>
void store_entries(const CacheHead& cache, Index block, Index offset, const float* key, const float* value) {
  const Index head_dim = cache.head_dim, block_size = cache.block_size;
  Entry* keys = (Entry*)(cache.data + block * cache.block_bytes);
  Entry* values = keys + head_dim * block_size + offset * head_dim;
  for (Index d = 0; d < head_dim; d++) store_entry(keys + d * block_size + offset, key[d]);
  for (Index d = 0; d < head_dim; d++) store_entry(values + d, value[d]);
}

void store_key_value(const CacheHead& cache, Index block, Index offset, const float* key, const float* value) {
  if (cache.storage == Storage::f32) return store_entries<float>(cache, block, offset, key, value);
  store_entries<uint16_t>(cache, block, offset, key, value);
}

// Positions, counted from the span's start.
struct Range {
  Index first, last;
};

template <class Entry>
class Span {
 public:
  explicit Span(const SpanTask& task) : task(task) {
    const Index head_dim = task.cache.head_dim, block_size = task.cache.block_size;
    const Index last = visible_to_token(task.tokens - 1).last;
    for (Index at = visible_to_token(0).first; at < last;) {
      const uint32_t position = task.span * kSpan + at;
      const Index offset = position % uint32_t(block_size), count = least(block_size - offset, last - at);
      const Index block = task.blocks[position / uint32_t(block_size)];
      const Entry* keys = (const Entry*)(task.cache.data + block * task.cache.block_bytes);
      for (Index i = 0; i < count; i += kLanes) runs[run_count++] = {keys + offset + i, at + i};
      for (Index i = 0; i < count; i++) values[at + i] = keys + (block_size + offset + i) * head_dim;
      at += count;
    }
    for (Index spare = 0; spare < kSpareRuns; spare++) runs[run_count + spare] = runs[run_count - 1];
  }

  void attend() {
    for_each_tile(task.tokens * task.group, [&](auto height, Index first_row) {
      constexpr int rows = height.value;
      Range ranges[rows];
      for (int row = 0; row < rows; row++) ranges[row] = visible_to_token(uint32_t(first_row + row) / task.group);
      score<rows>(first_row);
      for (int row = 0; row < rows; row++) weigh(first_row + row, ranges[row]);
      // No row meets a value it may not see, even with weight zero: a later token's NaN must not reach it.
      const Range common = {ranges[rows - 1].first, most(ranges[rows - 1].first, ranges[0].last)};
      for (int row = 0; row < rows; row++) {
        mix<1>(first_row + row, {ranges[row].first, least(common.first, ranges[row].last)});
      }
      mix<rows>(first_row, common);
      for (int row = 0; row < rows; row++) mix<1>(first_row + row, {common.last, ranges[row].last});
    });
  }

 private:
  // Up to a vector of neighbouring keys in one block.
  struct Run {
    const Entry* keys;
    Index at;
  };
  static constexpr Index kSpareRuns = 7;  // repeats of the last run, to fill a tile and its prefetches
  static constexpr Index kLineEntries = kCacheLine / sizeof(Entry), kValuesAhead = 12;
  // Few rows mean a decode step, which waits on memory; wide tiles keep more loads in flight.
  template <int Rows>
  static constexpr int kVecs = Rows <= kTileRows / 2 ? 4 : 2;

  const SpanTask& task;
  Run runs[kSpan + kSpareRuns];
  Index run_count = 0;
  const Entry* values[kSpan];

  Range visible_to_token(Index token) const {
    const Index end = task.first_position + token + 1 - task.span * kSpan;
    return {task.window ? least(most(end - task.window, 0), kSpan) : 0, least(most(end, 0), kSpan)};
  }

  template <int Rows>
  __attribute__((noinline)) void score(Index first_row) {
    const Index head_dim = task.cache.head_dim, block_size = task.cache.block_size;
    const float* queries = task.queries + first_row * head_dim;
    float* scores = task.scores + first_row * kScoreStride;
    // In ascending order, so that each run overwrites the unused lanes of the one before.
    for (const Run* run = runs; run < runs + run_count; run += kVecs<Rows>) {
      Tile<Rows, kVecs<Rows>> tile;
      for (Index d = 0; d < head_dim; d++) {
        UNROLL for (int v = 0; v < kVecs<Rows>; v += kLineEntries / kLanes) {
          __builtin_prefetch(run[v + kVecs<Rows>].keys + d * block_size);
        }
        tile.step(queries + d, head_dim,
                  [&](int v) INLINE_LAMBDA { return load_entries(run[v].keys + d * block_size); });
      }
      const Vec scale = splat(task.scale);
      tile.each([&](int row, int v, Vec sum)
                    INLINE_LAMBDA { store(scores + row * kScoreStride + run[v].at, sum * scale); });
    }
  }

  // Turns a row's scores into weights, and starts its partial result.
  __attribute__((noinline)) void weigh(Index row, Range range) {
    float* scores = task.scores + row * kScoreStride;
    float* partial = task.partials + row * task.partial_stride;
    const Index padded_head_dim = task.padded_head_dim;
    for (Index d = 0; d < padded_head_dim + kVirtualLanes; d += kLanes) store(partial + d, Vec{});
    if (range.first >= range.last) return;

    const Index first = range.first / kVirtualLanes * kVirtualLanes, last = whole_lanes(range.last);
    if (task.softcap) cap(scores + first, last - first, task.softcap, scores + first);
    for (Index at = first; at < range.first; at++) scores[at] = -kInfinity;
    for (Index at = range.last; at < last; at++) scores[at] = -kInfinity;
    Vec largest = splat(-kInfinity);
    for (Index at = first; at < last; at += kLanes) largest = larger(load(scores + at), largest);
    const float shift = largest_lane(largest);
    partial[padded_head_dim] = shift;
    partial[padded_head_dim + 1] = sum_over(first, last, [&](Index at) INLINE_LAMBDA {
      const Vec weight = exp(load(scores + at) - shift);
      store(scores + at, weight);
      return weight;
    });
  }

  template <int Rows>
  INLINE void mix(Index first_row, Range range) {
    if (range.first < range.last) add_values<Rows>(first_row, range);
  }

  template <int Rows>
  __attribute__((noinline)) void add_values(Index first_row, Range range) {
    const Index stride = task.partial_stride;
    const float* weights = task.scores + first_row * kScoreStride;
    for (Index d = 0; d < task.cache.head_dim; d += kVecs<Rows> * kLanes) {
      float* outputs = task.partials + first_row * stride + d;
      Tile<Rows, kVecs<Rows>> tile;
      tile.each([&](int row, int v, Vec& sum) INLINE_LAMBDA { sum = load(outputs + row * stride + v * kLanes); });
      for (Index at = range.first; at < range.last; at++) {
        const Entry* value = values[at] + d;
        if (kVecs<Rows> == 4 && d == 0) {
          const Entry* ahead = values[least(at + kValuesAhead, range.last - 1)];
          for (Index entry = 0; entry < task.cache.head_dim; entry += kLineEntries) __builtin_prefetch(ahead + entry);
        }
        tile.step(weights + at, kScoreStride, [&](int v) INLINE_LAMBDA { return load_entries(value + v * kLanes); });
      }
      tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { store(outputs + row * stride + v * kLanes, sum); });
    }
  }
};

void attend_span(const SpanTask& task) {
  if (task.cache.storage == Storage::f32) return Span<float>(task).attend();
  Span<uint16_t>(task).attend();
}

void merge_span(float* total, const float* partial, Index padded_head_dim) {
  const Index shift = padded_head_dim, weight = padded_head_dim + 1;
  if (partial[weight] == 0) return;  // the row sees nothing of this span
  if (total[weight] == 0) {
    __builtin_memcpy(total, partial, (weight + 1) * sizeof(float));
    return;
  }
  const float largest = partial[shift] > total[shift] ? partial[shift] : total[shift];
  const Vec keep = exp(splat(total[shift] - largest)), take = exp(splat(partial[shift] - largest));
  for (Index d = 0; d < padded_head_dim; d += kLanes) {
    store(total + d, fma(load(partial + d), take, load(total + d) * keep));
  }
  total[shift] = largest;
  total[weight] = partial[weight] * take[0] + total[weight] * keep[0];
}

}  // namespace
}  // namespace infer
