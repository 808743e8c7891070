// Compiled once per instruction set, like kernels.cpp.
//
// A few rows restore their levels in registers. More rows restore a superblock into the first-level cache, and share
// it. Both do the same arithmetic. With int8 inputs a run's sum is an exact integer, on every instruction set.
#include "quantised.h"

#include "levels.h"

namespace infer {
namespace {

constexpr int kQuantisedRows = kLanes == 8 ? 6 : 8;

// Up to this many rows go by twos, and restore their levels in registers.
template <Dot D>
constexpr Index kMostPackedRows = D == Dot::f32 ? 4 : 2;

// A tile of few rows sums several runs at once, or the multipliers would wait on each other. Four runs of 8-bit codes
// lie too far apart to stream well.
constexpr int runs_at_once(int rows, bool is_narrow) {
  if (rows == 1) return is_narrow && kLanes != 8 ? 4 : 2;
  return rows <= 4 && kLanes != 8 ? 2 : 1;
}

// A band is [superblocks][rows] of these.
template <Dot D>
struct Inputs {
  float words[kMostRuns][kLineSteps<D>];  // by line
  struct Run {
    float start;      // of its sums; an integer's bits, if they are integers
    float minus_sum;  // of its inputs
    float scale;      // of its inputs, if they are integers
  } runs[kMostRuns];
};
static_assert(sizeof(Inputs<Dot::f32>) == kSuperblockWords * sizeof(float));

INLINE void store_pairs(float* to, HalfBits halves) {
  typedef uint64_t Quads __attribute__((vector_size(sizeof(HalfBits))));
  Quads quads = (Quads)halves;
  const Quads swapped = (quads ^ quads >> 16) & 0xffff0000u;
  quads ^= swapped | swapped << 16;
  __builtin_memcpy(to, &quads, sizeof quads);
}

// Rounds a block to whole multiples of a 127th of its largest, which it returns.
INLINE float round_to_int8(Vec (&values)[kBlockInputs / kLanes]) {
  Ints sizes = {};  // compared as integers, a NaN is the largest, and so reaches the scale
  UNROLL for (Vec value : values) {
    const Ints size = (Ints)value & INT32_MAX;
    sizes = size > sizes ? size : sizes;
  }
  const float largest = __builtin_bit_cast(float, largest_lane(sizes)), inverse = largest > 1e-30f ? 127 / largest : 0;
  UNROLL for (Vec& value : values) {
    value = __builtin_convertvector((Ints)((Bits)(value * inverse + kRounder) << 24) >> 24, Vec);
  }
  return largest / 127;
}

template <Dot D>
void stage_row(const Band& band, Index row, const float* from) {
  constexpr Index kVecs = kBlockInputs / kLanes;
  const Matrix& matrix = *band.matrix;
  const Quantisation& quantisation = *matrix.quantisation;
  const int zero = quantisation.zero + excess(D, quantisation.codes);
  const bool halved = quantisation.run_inputs == kLineInputs, rounded = matrix.precision != Precision::f32;
  // Runs past the last are multiplied too, and must not be slowed by subnormal numbers.
  const Index inputs = matrix.inputs, end = (inputs + 4 * kBlockInputs - 1) & -(4 * kBlockInputs);
  for (size_t first = 0; first < size_t(end); first += kBlockInputs) {
    Inputs<D>& to = ((Inputs<D>*)band.data)[first / kSuperblockInputs * band.rows + row];
    const size_t line = first % kSuperblockInputs / kLineInputs;
    Vec values[kVecs];
    UNROLL for (Index v = 0; v < kVecs; v++) values[v] = load_within(from, first + v * kLanes, inputs, 0);
    float scale = 1;
    if constexpr (kIsInteger<D>) scale = round_to_int8(values);

    UNROLL for (Index v = 0; v < kVecs; v++) {
      float* const words = to.words[line + v * kLanes / kLineInputs] + v * kLanes % kLineInputs / 4 * kQuadWords<D>;
      if (!kIsInteger<D> && rounded) values[v] = (Vec)round_to_bf16((Bits)values[v]);
      if constexpr (D == Dot::f32) {
        store(words, values[v]);
      } else if constexpr (D == Dot::bf16) {
        store_pairs(words, __builtin_convertvector((Bits)values[v] >> 16, HalfBits));
      } else if constexpr (D == Dot::pairs) {
        store_pairs(words, __builtin_convertvector(__builtin_convertvector(values[v], Ints), HalfBits));
      } else {
        const LaneBytes bytes = __builtin_convertvector(__builtin_convertvector(values[v], Ints), LaneBytes);
        __builtin_memcpy(words, &bytes, sizeof bytes);
      }
    }
    const auto note_run = [&](Index run, Index begin, Index count) INLINE_LAMBDA {
      LaneSums sums;
      UNROLL for (Index v = 0; v < count; v++) sums.add(v, values[begin + v]);
      const float sum = sums.total();
      const float start = kIsInteger<D> ? __builtin_bit_cast(float, -zero* int32_t(sum)) : -zero * sum;
      to.runs[run] = {start, -sum * scale, scale * quantisation.unit};
    };
    if (halved) {
      note_run(line, 0, kVecs / 2), note_run(line + 1, kVecs / 2, kVecs / 2);
    } else {
      note_run(line / 2, 0, kVecs);
    }
  }
}

template <Dot D>
INLINE Vec dot(Vec inputs, Vec levels, Vec sums) {
  const auto generic = [](auto a, auto b, auto c) INLINE_LAMBDA {
    if constexpr (D == Dot::f32) return fma(a, b, c);
    if constexpr (D == Dot::bf16) return bf16_dot(a, b, c);
    if constexpr (D == Dot::pairs) return (Vec)((Ints)c + (Ints)pair_dot(a, b));
    if constexpr (D == Dot::nibbles) return (Vec)((Shorts)c + (Shorts)byte_dot(a, b));
    if constexpr (D == Dot::quads) return quad_dot(a, b, c);
  };
  return in_register(generic(inputs, levels, sums));
}

// What the passes over one superblock of a panel share.
struct Pass {
  const Quantisation& quantisation;
  const Superblock* places;
  const char* superblock;
  const char* ahead;  // the next weights to fetch
  const Index pace;   // bytes of them for each quad that a pass goes over
  Factors factors;

  INLINE Pass(const Quantisation& quantisation, Index pace) : quantisation(quantisation), pace(pace) {}
};

// Asks for more of the weights ahead. Asked for in large bursts, they would stall the arithmetic.
INLINE void fetch(const char*& ahead, Index bytes) {
  Index at = 0;
  do __builtin_prefetch(ahead + at, 0, 2);
  while ((at += kCacheLine) < bytes);
  ahead += bytes;
}

// Levels that have been restored, as [lines][steps][2].
template <Dot D>
struct Restored {
  const Vec* words;

  INLINE const Vec* quad(size_t line, int number, int v) const {
    return words + 2 * (line * kLineSteps<D> + number * kQuadWords<D>)+v;
  }
  INLINE Vec word(const Vec* quad, int number) const { return quad[2 * number]; }
};

// Adds a superblock to each row's two totals, which are four vectors from the last row's.
template <Dot D, int Rows, int Runs, class Source>
INLINE void multiply_runs(Pass& pass, const Source& source, const Inputs<D>* inputs, Vec* __restrict totals) {
  const size_t lines = pass.quantisation.run_inputs / kLineInputs, runs = pass.places->lines >> (lines - 1);
  const int group_shift = __builtin_ctzl(pass.quantisation.group_inputs) - __builtin_ctzl(lines * kLineInputs);
  const Factors& factors = pass.factors;
  const char* ahead = pass.ahead;
  const Index pace = Runs * pass.pace;
  for (size_t first = 0; first < runs; first += Runs) {
    if (Runs == 1) fetch(ahead, lines * kLineInputs / 4 * pace);
    Vec sums[Runs][Rows][2];
    UNROLL for (int run = 0; run < Runs; run++) {
      UNROLL for (int row = 0; row < Rows; row++) {
        sums[run][row][0] = sums[run][row][1] = D == Dot::nibbles ? Vec{} : splat(inputs[row].runs[first + run].start);
      }
    }
    size_t line = first * lines;
    do {
      UNROLL for (int number = 0; number < kLineInputs / 4; number++) {
        if (Runs > 1) fetch(ahead, pace);
        UNROLL for (int run = 0; run < Runs; run++) {
          const size_t own = line + run * lines;
          const decltype(source.quad(0, 0, 0)) quads[] = {source.quad(own, number, 0), source.quad(own, number, 1)};
          UNROLL for (int word = 0; word < kQuadWords<D>; word++) {
            const Vec levels[] = {source.word(quads[0], word), source.word(quads[1], word)};
            UNROLL for (int row = 0; row < Rows; row++) {
              const Vec input = splat(inputs[row].words[own][number * kQuadWords<D> + word]);
              UNROLL for (int v = 0; v < 2; v++) sums[run][row][v] = dot<D>(input, levels[v], sums[run][row][v]);
            }
          }
        }
      }
    } while (++line < (first + 1) * lines);

    const auto add = [&](int run, bool has_offsets) INLINE_LAMBDA {
      const size_t group = (first + run) >> group_shift;
      const Vec scales[] = {factors.scales[group][0], factors.scales[group][1]};
      const Vec offsets[] = {has_offsets ? factors.offsets[group][0] : Vec{},
                             has_offsets ? factors.offsets[group][1] : Vec{}};
      UNROLL for (int row = 0; row < Rows; row++) {
        const auto own = inputs[row].runs[first + run];
        UNROLL for (int v = 0; v < 2; v++) {
          Vec total = totals[4 * row + v], sum = sums[run][row][v];
          if (D == Dot::nibbles) sum = (Vec)((Ints)pair_dot(sum, (Vec)(Shorts{} + 1)) + (Ints)splat(own.start));
          total = kIsInteger<D> ? fma(__builtin_convertvector((Ints)sum, Vec), scales[v] * own.scale, total)
                                : fma(sum, scales[v], total);
          totals[4 * row + v] = has_offsets ? fma(splat(own.minus_sum), offsets[v], total) : total;
        }
      }
    };
    UNROLL for (int run = 0; run < Runs; run++) {
      if (run > 0 && first + run >= runs) break;
      factors.has_offsets ? add(run, true) : add(run, false);
    }
  }
  pass.ahead = ahead;
}

template <Dot D, Codes C, int Rows>
void multiply_packed(Pass& pass, const Inputs<D>* inputs, Vec* totals) {
  multiply_runs<D, Rows, runs_at_once(Rows, kCodeBits[int(C)] < 8)>(
      pass, Levels<D, C>(pass.quantisation, *pass.places, pass.superblock), inputs, totals);
}

template <Dot D, int Rows>
__attribute__((noinline)) void multiply_tile(Pass& pass, const Vec* restored, const Inputs<D>* inputs, Vec* totals) {
  multiply_runs<D, Rows, runs_at_once(Rows, false)>(pass, Restored<D>{restored}, inputs, totals);
}

template <Dot D, Codes C>
void restore(Pass& pass, Vec* room) {
  const Index lines = (pass.places->lines + 3) & -4;  // as many as a tile reads
  const Levels<D, C> levels(pass.quantisation, *pass.places, pass.superblock);
  for (Index line = 0; line < lines; line++) {
    fetch(pass.ahead, kLineInputs / 4 * pass.pace);
    Vec words[kLineSteps<D>][2];
    UNROLL for (int step = 0; step < kLineSteps<D>; step++) {
      UNROLL for (int v = 0; v < 2; v++) {
        words[step][v] = levels.word(levels.quad(line, step / kQuadWords<D>, v), step % kQuadWords<D>);
      }
    }
    UNROLL for (int step = 0; step < kLineSteps<D>; step++) {
      UNROLL for (int v = 0; v < 2; v++) room[2 * (line * kLineSteps<D> + step) + v] = words[step][v];
    }
  }
}

template <Dot D>
struct Kernels {
  void (*multiply_packed[2])(Pass&, const Inputs<D>*, Vec*);  // one row, and two
  void (*restore)(Pass&, Vec*);
};

template <Dot D>
Kernels<D> kernels_for(Codes codes) {
  Kernels<D> found = {};
  with_height<int(Codes::table) + 1>(int(codes) + 1, [&](auto number) {
    constexpr Codes C = Codes(number.value - 1);
    if constexpr (D == Dot::nibbles ? C == Codes::int4 : !kIsInteger<D> || C != Codes::e4m3) {
      found = {{multiply_packed<D, C, 1>, multiply_packed<D, C, 2>}, restore<D, C>};
    }
  });
  return found;
}

template <Dot D>
void multiply_panels(const MatmulTask& task, StripSums& sums) {
  const Matrix& matrix = *task.matrix;
  const Quantisation& quantisation = *matrix.quantisation;
  const Kernels<D> kernels = kernels_for<D>(quantisation.codes);
  const Index rows = task.band.rows;
  const bool is_packed = rows <= kMostPackedRows<D>;
  const bool restores =
      !is_packed && !(D == Dot::quads && quantisation.codes == Codes::int8 && !excess(D, Codes::int8));
  const Index tiles = is_packed ? (rows + 1) / 2 : (rows + kQuantisedRows - 1) / kQuantisedRows;
  const Index superblocks = (matrix.inputs + kSuperblockInputs - 1) / kSuperblockInputs;
  const Index quads = (restores + tiles) * kSuperblockInputs / 4, least_height = rows / tiles,
              taller_tiles = rows % tiles;
  Vec room[kMostRuns * kLineSteps<D> * 2];
  Pass pass(quantisation, (quantisation.whole.bytes + quads - 1) / quads);

  for (Index panel = task.first_panel; panel < task.first_panel + task.panels; panel++) {
    Vec* const totals = &sums[0][panel % 2 * 2];
    for (Index row = 0; row < rows; row++) {
      totals[4 * row] = totals[4 * row + 1] = Vec{};
      prefetch_outputs<1>(task, row, panel);
    }
    for (Index number = 0; number < superblocks; number++) {
      const Inputs<D>* const inputs = (const Inputs<D>*)task.band.data + number * rows;
      pass.places = number + 1 < superblocks ? &quantisation.whole : &quantisation.last;
      pass.superblock = matrix.data + panel * matrix.panel_bytes + number * quantisation.whole.bytes;
      pass.ahead = pass.superblock + kWeightsAhead + !is_packed * quantisation.whole.bytes;
      read_factors(pass.superblock, *pass.places, pass.factors);
      if (restores) kernels.restore(pass, room);
      const Vec* const restored = restores ? room : (const Vec*)(pass.superblock + pass.places->codes);
      for (Index tile = 0, first = 0; tile < tiles; tile++) {
        const Index height = least_height + (tile < taller_tiles);
        if (is_packed) {
          kernels.multiply_packed[height - 1](pass, inputs + first, totals + 4 * first);
        } else {
          with_height<kQuantisedRows - 2>(height - 2, [&](auto less) INLINE_LAMBDA {
            multiply_tile<D, less.value + 2>(pass, restored, inputs + first, totals + 4 * first);
          });
        }
        first += height;
      }
    }
  }
}

// Calls work(Constant<dot>).
template <class Work>
INLINE void with_dot(const Matrix& matrix, Work work) {
  const Precision precision = matrix.precision;
  if (precision == Precision::int8_pairs && matrix.quantisation->codes == Codes::int4) {
    return work(Constant<int(Dot::nibbles)>{});
  }
  if (precision == Precision::int8_quads) return work(Constant<int(kHasQuadDot ? Dot::quads : Dot::pairs)>{});
  if (precision == Precision::int8_pairs) return work(Constant<int(Dot::pairs)>{});
  if (precision == Precision::bf16_dot) return work(Constant<int(kHasBf16Dot ? Dot::bf16 : Dot::f32)>{});
  work(Constant<int(Dot::f32)>{});
}

}  // namespace

inline namespace QUANTISED_OF(ISA_NAME) {

  void stage_quantised_row(const Band& band, Index row, const float* from, float* room) {
    const Matrix& matrix = *band.matrix;
    if (const int32_t* order = matrix.quantisation->order) {
      for (Index at = 0; at < matrix.inputs; at++) room[at] = from[order[at]];
      from = room;
    }
    with_dot(matrix, [&](auto dot) { stage_row<Dot(dot.value)>(band, row, from); });
  }

  void multiply_quantised(const MatmulTask& task, StripSums& sums) {
    with_dot(*task.matrix, [&](auto dot) { multiply_panels<Dot(dot.value)>(task, sums); });
  }

}  // namespace )
}  // namespace infer
