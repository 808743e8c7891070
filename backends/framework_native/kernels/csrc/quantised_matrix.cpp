#include "quantised_matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "weight_blocks.h"

namespace infer {
namespace {

constexpr Index kLineQuads = kLineInputs / 4;

Superblock lay_out(Index inputs, Index width, const Quantisation& quantisation, const QuantisedPart& like) {
  Superblock places = {};
  places.lines = inputs / kLineInputs, places.groups = ceil_div(inputs, quantisation.group_inputs);
  Index size = 0;
  const auto take = [&](Index bytes) { return std::exchange(size, size + bytes); };
  const auto place = [&](const PartFactors& factors) {
    if (!factors.inner) return FactorPlaces{};
    return FactorPlaces{factors.storage, take(places.groups * width * size_of(factors.storage)),
                        factors.outer ? take(2 * width) : -1};
  };
  places.scales = place(like.scales), places.minima = place(like.minima), places.zeros = place(like.zeros);
  size = round_up(size, 2 * width);  // a vector
  const Index bits = kCodeBits[int(quantisation.codes)], low_bits = bits == 8 ? 8 : 4;
  places.codes = take(inputs * width * low_bits / 8), places.high_bits = take(inputs * width * (bits - low_bits) / 8);
  places.bytes = size;
  return places;
}

// One column of one superblock.
class Column {
 public:
  Column(const Isa& isa, const Matrix& matrix, Index column, Index superblock)
      : quantisation(*matrix.quantisation),
        first(superblock * kSuperblockInputs),
        inputs(std::min(kSuperblockInputs, matrix.inputs - first)),
        places(first + inputs < matrix.inputs ? quantisation.whole : quantisation.last),
        bits(kCodeBits[int(quantisation.codes)]),
        width(2 * isa.lanes),
        column(column % width),
        start(matrix.data + column / width * matrix.panel_bytes + superblock * quantisation.whole.bytes) {}

  char* factor(Index place, Storage storage, Index group) const {
    return start + place + (group * width + column) * size_of(storage);
  }

  float read_factor(const FactorPlaces& at, Index group) const {
    if (at.inner < 0) return 0;
    const char* const inner = factor(at.inner, at.storage, group);
    float value;
    if (at.outer < 0) return widen(inner, at.storage, 0, 1, 1, &value), value;
    widen(factor(at.outer, Storage::f16, 0), Storage::f16, 0, 1, 1, &value);
    return int8_t(*inner) * value;
  }

  // Codes for all of the superblock's lines, a byte each.
  void write_codes(const uint8_t* codes) const {
    for (Index line = 0; line < places.lines; line++) {
      uint32_t quads[kLineQuads], high = 0;
      std::memcpy(quads, codes + line * kLineInputs, sizeof quads);
      if (bits == 8) {
        for (Index quad = 0; quad < kLineQuads; quad++) word(places.codes, 4 * line + quad) = quads[quad];
        continue;
      }
      for (Index pair = 0; pair < 2; pair++) {
        word(places.codes, 2 * line + pair) = (quads[2 * pair] & 0x0f0f0f0f) | (quads[2 * pair + 1] & 0x0f0f0f0f) << 4;
      }
      if (bits == 4) continue;
      for (Index quad = 0; quad < kLineQuads; quad++) high |= (quads[quad] >> 4 & high_mask()) << quad * (bits - 4);
      uint32_t& to = word(places.high_bits, bits == 6 ? line : line / 2);
      to = bits == 5 && line % 2 ? to | high << 4 : high;
    }
  }

  uint32_t read_quad(Index quad) const {
    if (bits == 8) return word(places.codes, quad);
    const uint32_t low = word(places.codes, quad / 2) >> quad % 2 * 4 & 0x0f0f0f0f, high_bit = quad * (bits - 4);
    return bits == 4 ? low : low | (word(places.high_bits, high_bit / 8) >> high_bit % 8 & high_mask()) << 4;
  }

  const Quantisation& quantisation;
  const Index first, inputs;
  const Superblock& places;

 private:
  uint32_t& word(Index place, Index number) const {
    return reinterpret_cast<uint32_t*>(start + place)[number * width + column];
  }
  uint32_t high_mask() const { return bits == 6 ? 0x03030303 : 0x01010101; }

  const Index bits, width, column;
  char* const start;
};

float level_of(const Quantisation& quantisation, uint8_t code) {
  if (quantisation.codes == Codes::table) return quantisation.levels[code];
  if (quantisation.codes != Codes::e4m3) return code - quantisation.zero;
  const int exponent = code >> 3 & 15, fraction = code & 7;
  return (code >> 7 ? -1 : 1) * float((exponent ? fraction + 8 : fraction) << std::max(exponent, 1)) / 1024;
}

// Levels that the runtime's dot product cannot hold exactly take the next widest.
Precision precision_for(const Runtime& runtime, const Scheme& scheme) {
  if (runtime.is_int8() && scheme.unit != 0) return runtime.precision;
  const auto fits_bf16 = [](float level) { return std::bit_cast<uint32_t>(level) % 0x10000 == 0; };
  const bool widens = runtime.float_precision == Precision::bf16_dot && !std::ranges::all_of(scheme.table, fits_bf16);
  return widens ? Precision::bf16_rounded : runtime.float_precision;
}

}  // namespace

void allocate_quantised(Runtime& runtime, Matrix& matrix, const Scheme& scheme, const QuantisedPart& like) {
  const bool has_table = scheme.codes == Codes::table, is_one_group = scheme.group_size >= matrix.inputs;
  require(scheme.group_size > 0 && (is_one_group || scheme.group_size % kLineInputs == 0),
          "a group must be a whole row, or a multiple of 16 inputs");
  require(scheme.table.size() == (has_table ? 16 : 0), "a table has 16 levels");
  require(scheme.codes != Codes::e4m3 || scheme.unit == 0, "FP8 numbers do not fit int8");
  require(scheme.order.empty() || Index(scheme.order.size()) == matrix.inputs, "an order must place every input");
  for (int32_t input : scheme.order) require(0 <= input && input < matrix.inputs, "an order names no such input");

  Quantisation& made = runtime.quantisations.emplace_back();
  matrix.quantisation = &made, matrix.precision = precision_for(runtime, scheme);
  made.codes = scheme.codes, made.zero = scheme.zero, made.unit = 1;
  made.group_inputs = is_one_group ? kSuperblockInputs : std::gcd(scheme.group_size, kSuperblockInputs);
  made.run_inputs = std::min(made.group_inputs, kBlockInputs);
  for (const PartFactors* factors : {&like.scales, &like.minima, &like.zeros}) {
    require((factors->storage == Storage::int8) == bool(factors->outer),
            "int8 factors, and no others, have outer ones");
    require(!factors->outer || kSuperblockInputs % scheme.group_size == 0, "an outer factor must cover whole groups");
  }
  if (!scheme.order.empty()) {
    int32_t* order = reinterpret_cast<int32_t*>(runtime.activations.floats(matrix.inputs));
    made.order = order, std::ranges::copy(scheme.order, order);
  }
  for (size_t code = 0; code < scheme.table.size(); code++) {
    made.levels[code] = scheme.table[code];
    made.bf16_levels[code] = made.bf16_levels[code + 16] = std::bit_cast<uint32_t>(scheme.table[code]) >> 16;
    if (matrix.precision < Precision::int8_pairs) continue;
    made.zero = 128, made.unit = scheme.unit, made.integer_levels[code] = 128 + int(scheme.table[code] / scheme.unit);
  }

  const Index width = 2 * runtime.isa.lanes, before_last = (matrix.inputs - 1) / kSuperblockInputs;
  made.whole = lay_out(kSuperblockInputs, width, made, like);
  made.last = lay_out(matrix.padded_inputs - before_last * kSuperblockInputs, width, made, like);
  matrix.row_words = (before_last + 1) * kSuperblockWords;
  matrix.panel_bytes = before_last * made.whole.bytes + made.last.bytes;
  matrix.data = runtime.weights.bytes(matrix.panels * matrix.panel_bytes + kOverrunVectors * 2 * width);
}

void write_superblock(const Isa& isa, const Matrix& matrix, Index column, Index superblock, const QuantisedPart& part,
                      Index output, Index group_size) {
  const Column to(isa, matrix, column, superblock);
  uint8_t codes[kSuperblockInputs];
  std::fill(std::copy_n(part.codes + output * matrix.inputs + to.first, to.inputs, codes), std::end(codes), 0);
  to.write_codes(codes);

  const Index groups = ceil_div(matrix.inputs, group_size), step = to.quantisation.group_inputs;
  const auto write = [&](const PartFactors& from, const FactorPlaces& at) {
    if (at.inner < 0) return;
    const auto copy = [&](const auto* inner) {
      for (Index group = 0; group < to.places.groups; group++) {
        // A group that is all padding takes its neighbour's.
        const uint32_t input = std::min(to.first + group * step, matrix.inputs - 1);
        const auto* factor = inner + output * groups + input / uint32_t(group_size);
        std::memcpy(to.factor(at.inner, at.storage, group), factor, sizeof *factor);
      }
    };
    if (at.storage == Storage::f32) return copy(static_cast<const uint32_t*>(from.inner));
    if (at.storage != Storage::int8) return copy(static_cast<const uint16_t*>(from.inner));
    copy(static_cast<const int8_t*>(from.inner));
    const uint16_t* outer = from.outer + output * ceil_div(matrix.inputs, kSuperblockInputs) + superblock;
    std::memcpy(to.factor(at.outer, Storage::f16, 0), outer, sizeof *outer);
  };
  write(part.scales, to.places.scales), write(part.minima, to.places.minima), write(part.zeros, to.places.zeros);

  // The kernels would read FP8's NaN as 480, so it moves to the scales. It spoils the same outputs there.
  if (to.quantisation.codes != Codes::e4m3) return;
  uint8_t largest = 0;
  for (uint8_t code : codes) largest = std::max<uint8_t>(largest, code & 0x7f);
  const FactorPlaces& at = to.places.scales;
  if (largest == 0x7f) std::memset(to.factor(at.inner, at.storage, 0), 0xff, size_of(at.storage));
}

void round_superblock(const Isa& isa, const Matrix& matrix, Index column, Index superblock, const float* weights) {
  const Column to(isa, matrix, column, superblock);
  uint8_t codes[kSuperblockInputs];
  for (Index block = 0; block < to.places.groups; block++, weights += kBlockInputs) {
    // Compared as integers, a NaN is the largest, and so reaches the scale.
    int32_t largest = 0;
    for (Index at = 0; at < kBlockInputs; at++)
      largest = std::max(largest, std::bit_cast<int32_t>(weights[at]) & INT32_MAX);
    // Rounded up, so that no weight is past 127.
    const uint32_t bits = std::bit_cast<uint32_t>(std::bit_cast<float>(largest) / 127);
    const uint16_t scale = std::min<uint32_t>((bits + 0xffff) >> 16, 0x7fff);
    std::memcpy(to.factor(to.places.scales.inner, Storage::bf16, block), &scale, sizeof scale);
    const float divisor = scale ? std::bit_cast<float>(uint32_t{scale} << 16) : 1;
    for (Index at = 0; at < kBlockInputs; at++) {
      codes[block * kBlockInputs + at] = std::bit_cast<uint32_t>(weights[at] / divisor + kRounder) + 128;
    }
  }
  to.write_codes(codes);
}

void add_quantised_column(const Isa& isa, const Matrix& matrix, Index column, float* to) {
  const Quantisation& quantisation = *matrix.quantisation;
  const Index size = quantisation.group_inputs;
  for (Index superblock = 0; superblock * kSuperblockInputs < matrix.inputs; superblock++) {
    const Column from(isa, matrix, column, superblock);
    for (Index group = 0; group < from.places.groups; group++) {
      const float scale = from.read_factor(from.places.scales, group),
                  zero = from.read_factor(from.places.zeros, group),
                  minimum = from.read_factor(from.places.minima, group);
      for (Index at = group * size; at < std::min((group + 1) * size, from.inputs); at++) {
        const float level = level_of(quantisation, from.read_quad(at / 4) >> at % 4 * 8);
        to[quantisation.order ? quantisation.order[from.first + at] : from.first + at] +=
            (level - zero) * scale - minimum;
      }
    }
  }
}

}  // namespace infer
