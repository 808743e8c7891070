// Attention over one span of the block cache, and the writes that fill the cache.
//
// Loads may run past the positions or dimensions in use. Those lanes are never read back, so stale blocks are harmless.
#pragma once

#include "rows.h"
#include "span.h"
#if defined(__AVX512BF16__)
#include "dot_attention.h"
#endif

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
  Entry* keys = (Entry*)(cache.data + block * cache.unit_bytes);
  Entry* values = keys + head_dim * block_size + offset * head_dim;
  for (Index d = 0; d < head_dim; d++) store_entry(keys + d * block_size + offset, key[d]);
  for (Index d = 0; d < head_dim; d++) store_entry(values + d, value[d]);
}

template <class Entry>
void store_latent_entries(const CacheHead& cache, Index block, Index offset, const float* latent) {
  Entry* to = (Entry*)(cache.data + block * cache.unit_bytes) + offset * 2 * cache.head_dim;
  for (Index d = 0; d < 2 * cache.head_dim; d++) store_entry(to + d, latent[d]);
}

void store_latent(const CacheHead& cache, Index block, Index offset, const float* latent) {
  if (cache.storage == Storage::f32) return store_latent_entries<float>(cache, block, offset, latent);
  store_latent_entries<uint16_t>(cache, block, offset, latent);
}

void store_key_value(const CacheHead& cache, Index block, Index offset, const float* key, const float* value) {
#if defined(__AVX512BF16__)
  if (cache.paired) return store_paired(cache, block, offset, key, value);
#endif
  if (cache.storage == Storage::f32) return store_entries<float>(cache, block, offset, key, value);
  store_entries<uint16_t>(cache, block, offset, key, value);
}

template <class Entry>
class Span {
 public:
  explicit Span(const SpanTask& task) : task(task), entries(task), lookahead(task, sizeof(Entry)) {}

  void attend() {
    if (task.latent) score_latents();
    for_each_tile(task.tokens * task.group, [&](auto height, Index first_row) {
      constexpr int rows = height.value;
      Range ranges[rows];
      for (int row = 0; row < rows; row++) {
        ranges[row] = visible_to_token(task, uint32_t(first_row + row) / uint32_t(task.group));
      }
      if (task.latent) {
        tile_scores = task.scores + first_row * kScoreStride;
      } else {
        score<rows>(first_row, ranges[rows - 1].last);
      }
      weigh(first_row, rows, ranges);
      // No row meets a value it may not see, even with weight zero: a later token's NaN must not reach it.
      const Range common = {ranges[rows - 1].first, most(ranges[rows - 1].first, ranges[0].last)};
      for (int row = 0; row < rows; row++) {
        mix<1>(first_row, row, {ranges[row].first, least(common.first, ranges[row].last)});
      }
      mix<rows>(first_row, 0, common);
      for (int row = 0; row < rows; row++) mix<1>(first_row, row, {common.last, ranges[row].last});
    });
  }

 private:
  template <int Rows>
  static constexpr Index kStepsBytes = kSteps* kVecs<Rows>* kLanes * sizeof(Entry);

  const SpanTask& task;
  const SpanEntries<Entry> entries;
  Lookahead lookahead;
  float* tile_scores = task.scores;

  // Every row's scores. Latents lie position by position, as values do, so here the lanes are rows.
  __attribute__((noinline)) void score_latents() {
    const Index width = 2 * task.cache.head_dim, stride = whole_lanes(width), rows = task.tokens * task.group;
    const Index first = visible_to_token(task, 0).first, last = visible_to_token(task, task.tokens - 1).last;
    for_each_tile(last - first, [&](auto height, Index at) {
      for (int each = 0; each < height.value; each++) {
        const Entry* latent = entries.values[first + at + each];
        for (Index d = 0; d < width; d += kLanes) store(task.widened + each * stride + d, load_entries(latent + d));
      }
      Index row = 0;
      for (; row + kLanes < rows; row += 2 * kLanes) score_widened<height.value, 2>(row, first + at);
      if (row < rows) score_widened<height.value, 1>(row, first + at);
    });
  }

  template <int Positions, int Vecs>
  __attribute__((noinline)) void score_widened(Index first_row, Index at) {
    const Index width = 2 * task.cache.head_dim, stride = whole_lanes(width), rows = task.tokens * task.group;
    const float* queries = task.queries + first_row;
    Tile<Positions, Vecs> tile;
    for (Index d = 0; d < width; d++, queries += whole_lanes(rows)) {
      tile.step(task.widened + d, stride, [&](int v) INLINE_LAMBDA { return load(queries + v * kLanes); });
    }
    float sums[Positions][Vecs * kLanes];
    tile.each([&](int each, int v, Vec sum) INLINE_LAMBDA { store(sums[each] + v * kLanes, sum * task.scale); });
    for (Index row = first_row; row < least(rows, first_row + Vecs * kLanes); row++) {
      for (int each = 0; each < Positions; each++)
        task.scores[row * kScoreStride + at + each] = sums[each][row - first_row];
    }
  }

  template <int Rows>
  __attribute__((noinline)) void score(Index first_row, Index last) {
    const Index head_dim = task.cache.head_dim, stride = entries.key_stride,
                line = task.tokens * task.group * kLineWords;
    Lookahead ahead = lookahead;
    // In ascending order, so that each run overwrites the unused lanes of the one before.
    for (auto* run = entries.runs; run < entries.runs + entries.run_count && run->at < last; run += kVecs<Rows>) {
      Tile<Rows, kVecs<Rows>> tile;
      const Entry* keys[kVecs<Rows>];
      UNROLL for (int v = 0; v < kVecs<Rows>; v++) keys[v] = run[v].keys;
      const auto step = [&](const float* queries, Index d) INLINE_LAMBDA {
        tile.step(queries, kLineWords, [&](int v) INLINE_LAMBDA { return load_entries(keys[v] + d * stride); });
      };
      const auto query = [&](size_t d) INLINE_LAMBDA {
        return task.queries + d / kLineWords * line + first_row * kLineWords + d % kLineWords;
      };
      Index d = 0;
      for (; d + kSteps <= head_dim; d += kSteps) {
        ahead.template fetch<kStepsBytes<Rows>>();
        const float* queries = query(d);
        UNROLL for (Index each = 0; each < kSteps; each++) step(queries + each, d + each);
      }
      for (; d < head_dim; d++) step(query(d), d);
      const Vec scale = splat(task.scale);
      float* scores[kVecs<Rows>];
      UNROLL for (int v = 0; v < kVecs<Rows>; v++) scores[v] = task.scores + run[v].at;
      tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { store(scores[v] + row * kScoreStride, sum * scale); });
    }
    lookahead = ahead;
  }

  // Turns a tile's scores into weights, and starts its partial results.
  __attribute__((noinline)) void weigh(Index first_row, Index rows, const Range* ranges) {
    constexpr Index kTogether = kLanes == 16 ? 4 : kVirtualLanes / kLanes, kWidth = kTogether * kLanes;
    const Index padded_head_dim = task.padded_head_dim, stride = task.partial_stride;
    float* const partials = task.partials + first_row * stride;
    // A masked score has weight 0, which changes no sum.
    const Index first = ranges[0].first / kWidth * kWidth,
                last = (ranges[rows - 1].last + kWidth - 1) / kWidth * kWidth;
    float shifts[kTileRows];
    for (Index row = 0; row < rows; row++) {
      float* scores = tile_scores + row * kScoreStride;
      if (task.softcap) cap(scores + first, last - first, task.softcap, scores + first);
      const bool whole = ranges[row].first <= first && ranges[row].last >= last;
      Vec largest = splat(-kInfinity);
      for (Index at = first; at < last; at += kLanes) {
        Vec some = load(scores + at);
        if (!whole) {
          const Ints places = lane_numbers() + int32_t(at);
          const Ints seen = (places >= int32_t(ranges[row].first)) & (places < int32_t(ranges[row].last));
          some = seen ? some : splat(-kInfinity);
          store(scores + at, some);
        }
        largest = larger(some, largest);
      }
      shifts[row] = largest_lane(largest);
    }
    for (Index row = 0; row < rows; row++) {
      float *scores = tile_scores + row * kScoreStride, *partial = partials + row * stride;
      for (Index d = 0; d < padded_head_dim; d += kLanes) store(partial + d, in_register(Vec{}));
      partial[padded_head_dim] = shifts[row], partial[padded_head_dim + 1] = 0;
      if (ranges[row].first >= ranges[row].last) continue;
      LaneSums sums;
      for (Index at = first; at < last; at += kWidth) {
        Vec weights[kTogether];
        UNROLL for (Index v = 0; v < kTogether; v++) weights[v] = load(scores + at + v * kLanes) - shifts[row];
        exp_each(weights);
        UNROLL for (Index v = 0; v < kTogether; v++) store(scores + at + v * kLanes, weights[v]),
            sums.add(v, weights[v]);
      }
      partial[padded_head_dim + 1] = sums.total();
    }
  }

  template <int Rows>
  INLINE void mix(Index first_row, Index row, Range range) {
    if (range.first < range.last) add_values<Rows>(first_row, row, range);
  }

  template <int Rows>
  __attribute__((noinline)) void add_values(Index first_row, Index row, Range range) {
    const Index stride = task.partial_stride, width = task.latent ? task.latent : task.cache.head_dim;
    const float* weights = tile_scores + row * kScoreStride;
    Lookahead ahead = lookahead;
    for (Index d = 0; d < width; d += kVecs<Rows> * kLanes) {
      float* outputs = task.partials + (first_row + row) * stride + d;
      Tile<Rows, kVecs<Rows>> tile;
      tile.each([&](int row, int v, Vec& sum) INLINE_LAMBDA { sum = load(outputs + row * stride + v * kLanes); });
      const auto step = [&](Index at) INLINE_LAMBDA {
        const Entry* value = entries.values[at] + d;
        tile.step(weights + at, kScoreStride, [&](int v) INLINE_LAMBDA { return load_entries(value + v * kLanes); });
      };
      Index at = range.first;
      for (; at + kSteps <= range.last; at += kSteps) {
        ahead.template fetch<kStepsBytes<Rows>>();
        UNROLL for (Index each = 0; each < kSteps; each++) step(at + each);
      }
      for (; at < range.last; at++) step(at);
      tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { store(outputs + row * stride + v * kLanes, sum); });
    }
    lookahead = ahead;
  }
};

void stage_query(const CacheHead& cache, const float* query, Index rows, float* to) {
#if defined(__AVX512BF16__)
  if (cache.paired) return stage_paired(query, cache.head_dim, rows, to);
#endif
  for (Index d = 0; d < cache.head_dim; d += kLineWords) {  // a row's padding leaves room for a whole last line
    __builtin_memcpy(to + d * rows, query + d, kLineWords * sizeof(float));
  }
}

void attend_span(const SpanTask& task) {
#if defined(__AVX512BF16__)
  if (task.cache.paired && !task.latent) return attend_with_dots(task);
#endif
  if (task.cache.storage == Storage::f32) return Span<float>(task).attend();
  Span<uint16_t>(task).attend();
}

void merge_span(float* totals, const float* partials, Index rows, Index padded_head_dim, Index stride) {
  const Index shift = padded_head_dim, weight = padded_head_dim + 1;
  for (Index first = 0; first < rows; first += kLanes) {
    const Index count = least(kLanes, rows - first);
    float largest[kLanes], keep[kLanes] = {}, take[kLanes] = {};
    for (Index row = 0; row < count; row++) {
      const float old_shift = totals[(first + row) * stride + shift],
                  new_shift = partials[(first + row) * stride + shift];
      largest[row] = new_shift > old_shift ? new_shift : old_shift;
      keep[row] = old_shift - largest[row], take[row] = new_shift - largest[row];
    }
    Vec factors[] = {load(keep), load(take)};
    exp_each(factors);
    store(keep, factors[0]), store(take, factors[1]);
    for (Index row = 0; row < count; row++) {
      float* total = totals + (first + row) * stride;
      const float* partial = partials + (first + row) * stride;
      if (partial[weight] == 0) continue;  // the row sees nothing of this span
      if (total[weight] == 0) {
        for (Index d = 0; d <= weight; d += kLanes) store(total + d, in_register(load(partial + d)));
        continue;
      }
      for (Index d = 0; d < padded_head_dim; d += kLanes) {
        store(total + d, fma(load(partial + d), splat(take[row]), load(total + d) * keep[row]));
      }
      total[shift] = largest[row];
      total[weight] = partial[weight] * take[row] + total[weight] * keep[row];
    }
  }
}

}  // namespace
}  // namespace infer
