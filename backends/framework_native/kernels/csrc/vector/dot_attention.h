// Attention over one span with AVX-512's bf16 dot products, at twice the peak of float32.
//
// Queries and weights are rounded to bf16; scores, sums and the softmax stay in float32. A dot product takes two
// neighbouring dimensions, or an even absolute position and the next, so no block size or chunk changes a bit.
#pragma once

#include <initializer_list>

#include "rows.h"
#include "span.h"

namespace infer {
namespace {

constexpr Index kPairLanes = 2 * kLanes;  // bf16 values in a vector
constexpr int kSpanVecs = kSpan / kLanes;

INLINE uint32_t first_lanes(Index count) { return count < kPairLanes ? (1u << count) - 1 : ~0u; }

// Two vectors of `count` floats as bf16, with zeros past their end.
INLINE Vec pack_within(const float* from, Index count, float factor = 1) {
  const uint32_t lanes = first_lanes(count);
  const Vec first = _mm512_maskz_loadu_ps(lanes, from), second = _mm512_maskz_loadu_ps(lanes >> kLanes, from + kLanes);
  return pack_bf16(first * factor, second * factor);
}

void store_paired(const CacheHead& cache, Index block, Index offset, const float* key, const float* value) {
  const Index head_dim = cache.head_dim, block_size = cache.block_size;
  uint32_t* const keys = (uint32_t*)(cache.data + block * cache.unit_bytes);
  uint16_t* const values = (uint16_t*)keys + head_dim * (block_size + offset);
  for (Index d = 0; d < head_dim; d += kPairLanes) {
    const Bits pairs = (Bits)pack_within(key + d, head_dim - d);
    for (Index pair = 0; pair < least(kLanes, (head_dim - d) / 2); pair++) {
      keys[(d / 2 + pair) * block_size + offset] = pairs[pair];
    }
    _mm512_mask_storeu_epi16(values + d, first_lanes(head_dim - d), (__m512i)pack_within(value + d, head_dim - d));
  }
}

INLINE Index paired_lines(Index head_dim) { return (head_dim + kPairLanes - 1) / kPairLanes; }

// A query is measured in its largest element, which weighs most in the scores and so is not rounded at all.
// That unit starts one more line.
void stage_paired(const float* query, Index head_dim, Index rows, float* to) {
  Vec sizes = splat(1e-30f);
  for (Index d = 0; d < head_dim; d += kLanes) {
    sizes = _mm512_max_ps(_mm512_abs_ps(_mm512_maskz_loadu_ps(first_lanes(head_dim - d), query + d)), sizes);
  }
  const float unit = largest_lane(sizes);
  for (Index d = 0; d < head_dim; d += kPairLanes, to += rows * kLineWords) {
    store(to, pack_within(query + d, head_dim - d, 1 / unit));
  }
  *to = unit;
}

// 2 ** x for x <= 0, within 1e-4, which is a twentieth of what rounding to bf16 then loses.
// The vectors go through each stage together, since one alone is a long chain.
template <int N>
INLINE void rough_exp2_each(Vec (&x)[N]) {
  Vec fraction[N], series[N];
  UNROLL for (int v = 0; v < N; v++) {
    fraction[v] = in_register(_mm512_reduce_ps(x[v], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
    series[v] = splat(0.0770670f);
  }
  UNROLL for (float coefficient : {0.2276450f, 0.6951168f, 1.0f}) {
    UNROLL for (int v = 0; v < N; v++) series[v] = in_register(fma(series[v], fraction[v], splat(coefficient)));
  }
  UNROLL for (int v = 0; v < N; v++) {  // with no denormals
    x[v] = _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x[v], splat(-86.0f), _CMP_NLT_UQ), series[v], x[v]);
  }
}

// The tokens of a task from `first_token` on.
class DotSpan {
 public:
  DotSpan(const SpanTask& task, Index first_token, Index tokens)
      : task(task),
        entries(task),
        lookahead(task, sizeof(uint16_t)),
        first_token(first_token),
        tokens(tokens),
        earliest(visible_to_token(task, first_token)),
        latest(visible_to_token(task, first_token + tokens - 1)) {}

  // A tile's rows meet each other's values with weight zero, which only a finite value allows.
  bool can_share_tiles() const {
    return are_finite({earliest.first, least(latest.first, earliest.last)}) && are_finite({earliest.last, latest.last});
  }

  void attend() {
    for_each_tile(tokens * task.group, [&](auto height, Index row) {
      constexpr int rows = height.value;
      const Index first_row = first_token * task.group + row;
      Range ranges[rows];
      const bool alike = earliest.first == latest.first && earliest.last == latest.last;
      for (int each = 0; each < rows; each++) {
        ranges[each] = alike ? latest : visible_to_token(task, uint32_t(first_row + each) / uint32_t(task.group));
      }
      score<rows>(first_row, ranges[rows - 1].last);
      if (row == 0) pair_values();  // only now, since scoring has fetched them
      weigh(first_row, rows, ranges);
      add_values<rows>(first_row, {ranges[0].first, ranges[rows - 1].last});
    });
  }

 private:
  template <int Rows>
  static constexpr Index kStepsBytes = kSteps* kVecs<Rows> * sizeof(Vec);

  const SpanTask& task;
  const SpanEntries<uint16_t> entries;
  Lookahead lookahead;
  const Index first_token, tokens;
  const Range earliest, latest;

  bool are_finite(Range range) const {
    uint32_t others = 0;
    for (Index at = range.first; at < range.last; at++) {
      for (Index d = 0; d < task.cache.head_dim; d += kPairLanes) {
        const __m512i exponent = _mm512_set1_epi16(0x7f80), value = (__m512i)load(entries.values[at] + d);
        others |= _mm512_mask_cmpeq_epi16_mask(first_lanes(task.cache.head_dim - d), value & exponent, exponent);
      }
    }
    return others == 0;
  }

  // Values lie in the cache position by position, since a pair of positions may straddle two blocks.
  // `task.widened` gets them as [dimension / kRowPadding][pair of positions][kRowPadding].
  float* paired_values(Index d, Index pair) const {
    return task.widened + (size_t(d) / kRowPadding * (kSpan / 2) + pair) * kRowPadding + size_t(d) % kRowPadding;
  }

  __attribute__((noinline)) void pair_values() {
    const Index first = earliest.first, last = latest.last, head_dim = task.cache.head_dim;
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    Lookahead ahead = lookahead;
    for (Index d = 0; d < head_dim; d += kPairLanes) {
      const auto value = [&](Index at) INLINE_LAMBDA {
        if (at < first || at >= last) return __m512i{};
        return _mm512_permutexvar_epi64(order, (__m512i)load(entries.values[at] + d));
      };
      float* to = paired_values(d, first / 2);
      for (Index at = first / 2 * 2; at < last; at += 2, to += kRowPadding) {
        if (tokens * task.group <= kTileRows) ahead.fetch<2 * sizeof(Vec)>();
        const __m512i even = value(at), odd = value(at + 1);
        store(to, (Vec)_mm512_unpacklo_epi16(even, odd)), store(to + kLanes, (Vec)_mm512_unpackhi_epi16(even, odd));
      }
    }
    lookahead = ahead;
  }

  template <int Rows>
  __attribute__((noinline)) void score(Index first_row, Index last) {
    const Index pairs = task.cache.head_dim / 2, stride = 2 * entries.key_stride,
                line = task.tokens * task.group * kLineWords;
    Lookahead ahead = lookahead;
    // In ascending order, so that each run overwrites the unused lanes of the one before.
    for (auto* run = entries.runs; run < entries.runs + entries.run_count && run->at < last; run += kVecs<Rows>) {
      Tile<Rows, kVecs<Rows>> tile;
      const uint16_t* keys[kVecs<Rows>];
      UNROLL for (int v = 0; v < kVecs<Rows>; v++) keys[v] = run[v].keys;
      const auto step = [&](const float* queries, Index pair) INLINE_LAMBDA {
        tile.dot_step(queries, kLineWords, [&](int v) INLINE_LAMBDA { return load(keys[v] + pair * stride); });
      };
      const auto query = [&](size_t pair) INLINE_LAMBDA {
        return task.queries + pair / kLineWords * line + first_row * kLineWords + pair % kLineWords;
      };
      Index pair = 0;
      for (; pair + kSteps <= pairs; pair += kSteps) {
        ahead.template fetch<kStepsBytes<Rows>>();
        const float* queries = query(pair);
        UNROLL for (Index each = 0; each < kSteps; each++) step(queries + each, pair + each);
      }
      for (; pair < pairs; pair++) step(query(pair), pair);
      float* scores[kVecs<Rows>];
      UNROLL for (int v = 0; v < kVecs<Rows>; v++) scores[v] = task.scores + run[v].at;
      tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { store(scores[v] + row * kScoreStride, sum); });
    }
    lookahead = ahead;
  }

  // Overwrites a tile's scores with their weights in bf16, and notes each row's largest score and sum of weights.
  __attribute__((noinline)) void weigh(Index first_row, Index rows, const Range* ranges) {
    const Index stride = task.partial_stride;
    float* const statistics = task.partials + first_row * stride + task.padded_head_dim;
    const float* const query_units =
        task.queries + (paired_lines(task.cache.head_dim) * task.tokens * task.group + first_row) * kLineWords;
    float largest[kTileRows], units[kTileRows];
    Vec unfolded[kTileRows];
    for (Index row = 0; row < rows; row++) {
      float* scores = task.scores + row * kScoreStride;
      units[row] = query_units[row * kLineWords] * task.scale;
      if (task.softcap)
        scale(scores, kSpan, units[row], scores), cap(scores, kSpan, task.softcap, scores), units[row] = 1;
      if (ranges[row].first > 0 || ranges[row].last < kSpan) {
        const Ints places = lane_numbers() - int32_t(ranges[row].first);
        const __m512i count = _mm512_set1_epi32(ranges[row].last - ranges[row].first);
        UNROLL for (int at = 0; at < kSpan; at += kLanes) {
          const __mmask16 seen = _mm512_cmplt_epu32_mask((__m512i)(places + at), count);
          store(scores + at, _mm512_mask_loadu_ps(splat(-kInfinity), seen, scores + at));
        }
      }
      Vec some[kSpanVecs];
      UNROLL for (int v = 0; v < kSpanVecs; v++) some[v] = load(scores + v * kLanes);
      UNROLL for (int half = kSpanVecs / 2; half > 0; half /= 2) {
        UNROLL for (int v = 0; v < half; v++) some[v] = _mm512_max_ps(some[v], some[v + half]);
      }
      unfolded[row] = some[0];
    }
    // Lanes are folded in loops of their own, where many rows' long chains overlap.
    for (Index row = 0; row < rows; row++) {
      largest[row] = ranges[row].first < ranges[row].last ? largest_lane(unfolded[row]) : 0;
    }
    const Vec ones = pack_bf16(splat(1), splat(1));
    for (Index row = 0; row < rows; row++) {
      float* scores = task.scores + row * kScoreStride;
      const Vec shift = splat(largest[row]), to_twos = splat(units[row] * 1.44269504f);
      Vec weights[kSpanVecs];
      UNROLL for (int v = 0; v < kSpanVecs; v++) weights[v] = (load(scores + v * kLanes) - shift) * to_twos;
      rough_exp2_each(weights);
      Vec sums[2] = {};  // of the rounded weights, so that the output is a true average of the values
      UNROLL for (int v = 0; v < kSpanVecs / 2; v++) {
        const Vec packed = pack_bf16(weights[2 * v], weights[2 * v + 1]);
        store(scores + v * kLanes, packed);
        sums[v % 2] = bf16_dot(packed, ones, sums[v % 2]);
      }
      unfolded[row] = sums[0] + sums[1];
    }
    for (Index row = 0; row < rows; row++) {
      statistics[row * stride] = largest[row] * units[row];
      statistics[row * stride + 1] = fold_lanes(unfolded[row], [](auto a, auto b) INLINE_LAMBDA { return a + b; });
    }
  }

  template <int Rows>
  __attribute__((noinline)) void add_values(Index first_row, Range range) {
    const Index stride = task.partial_stride, first = range.first / 2, last = (range.last + 1) / 2;
    const float* const weights = task.scores;
    Lookahead ahead = lookahead;
    for (Index d = 0; d < task.cache.head_dim; d += kVecs<Rows> * kLanes) {
      const float* const values = paired_values(d, 0);
      Tile<Rows, kVecs<Rows>> tile;
      const auto step = [&](Index pair) INLINE_LAMBDA {
        tile.dot_step(weights + pair, kScoreStride,
                      [&](int v) INLINE_LAMBDA { return load(values + pair * kRowPadding + v * kLanes); });
      };
      Index pair = first;
      for (; pair + kSteps <= last; pair += kSteps) {
        ahead.template fetch<kStepsBytes<Rows>>();
        UNROLL for (Index each = 0; each < kSteps; each++) step(pair + each);
      }
      for (; pair < last; pair++) step(pair);
      float* const outputs = task.partials + first_row * stride + d;
      tile.each([&](int row, int v, Vec sum) INLINE_LAMBDA { store(outputs + row * stride + v * kLanes, sum); });
    }
    lookahead = ahead;
  }
};

void attend_with_dots(const SpanTask& task) {
  if (DotSpan together(task, 0, task.tokens); together.can_share_tiles()) return together.attend();
  for (Index token = 0; token < task.tokens; token++) DotSpan(task, token, 1).attend();
}

}  // namespace
}  // namespace infer
