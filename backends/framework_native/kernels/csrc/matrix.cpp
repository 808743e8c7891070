#include "matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace infer {
namespace {

// Where a weight lies in its panel, in elements.
Index place_in_panel(Storage storage, Index panel_width, Index column, Index input) {
  if (storage == Storage::bf16) return (input / 2 * panel_width + column) * 2 + input % 2;
  return input * panel_width + column;
}

// Outputs are packed this many at a time, so that the cache lines they share are written once, by one thread.
constexpr Index kPackedTogether = 16;

void require_outputs(const Matrix& matrix, Index first, Index count) {
  require(0 <= first && first + count <= matrix.outputs * (1 + matrix.gated), "a matrix has no such outputs");
}

template <class Element, Storage S>
void pack_outputs(const Isa& isa, const Matrix& matrix, Index first, const MatrixPart& part, Index begin) {
  const Index panel_width = 2 * isa.lanes, count = std::min(kPackedTogether, part.outputs - begin);
  const Index inputs = matrix.inputs, stride = part.input_stride;
  Element* columns[kPackedTogether];
  for (Index at = 0; at < count; at++) {
    const Index column = column_of(isa, matrix, first + begin + at);
    columns[at] = reinterpret_cast<Element*>(matrix.data + column / panel_width * matrix.panel_bytes) +
                  place_in_panel(S, panel_width, column % panel_width, 0);
  }
  for (Index block = 0; block < inputs; block += kInputPadding) {
    const Index length = std::min(kInputPadding, inputs - block);
    for (Index at = 0; at < count; at++) {
      const Element* from = static_cast<const Element*>(part.data) + (begin + at) * part.output_stride + block * stride;
      Element* to = columns[at] + block * panel_width;
      for (size_t input = 0; input < size_t(length); input++) {
        to[place_in_panel(S, panel_width, 0, input)] = from[input * stride];
      }
    }
  }
}

void allocate(Runtime& runtime, Matrix& matrix, Storage storage) {
  constexpr Index kLeadIn = 64;  // products read a little before the first weight
  const Index panel_bytes = matrix.padded_inputs * 2 * runtime.isa.lanes * (storage == Storage::f32 ? 4 : 2);
  matrix.data = runtime.weights.bytes(kLeadIn + matrix.panels * panel_bytes) + kLeadIn;
  matrix.storage = storage, matrix.panel_bytes = panel_bytes;
}

inline float widen(uint16_t bits, Storage storage) {
  if (storage == Storage::bf16) {
    const uint32_t word = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &word, sizeof value);
    return value;
  }
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float special = fraction ? NAN : INFINITY;
  const float finite = std::ldexp(float(exponent ? fraction + 1024 : fraction), std::max(exponent, 1) - 25);
  return (bits >> 15 ? -1 : 1) * (exponent == 31 ? special : finite);
}

template <Storage S>
void widen_panel(const uint16_t* from, Index inputs, Index panel_width, float* to) {
  for (Index input = 0; input < inputs; input++, to += panel_width) {
    for (Index column = 0; column < panel_width; column++) {
      to[column] = widen(from[place_in_panel(S, panel_width, column, input)], S);
    }
  }
}

}  // namespace

Index column_of(const Isa& isa, const Matrix& matrix, Index output) {
  if (!matrix.gated) return output;
  const Index within = output % matrix.outputs;
  return (within / isa.lanes * 2 + output / matrix.outputs) * isa.lanes + within % isa.lanes;
}

Matrix& pack_matrix(Runtime& runtime, const std::vector<MatrixPart>& parts, Index inputs, Storage storage, bool gated,
                    const std::vector<float>& bias) {
  require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs), "a gate and its up must match");
  require(runtime.precision == Precision::f32 || storage == Storage::bf16, "bf16 arithmetic needs bf16 weights");
  Index columns = 0;
  for (const MatrixPart& part : parts) columns += part.outputs;
  require(bias.empty() || Index(bias.size()) == columns, "a bias needs one value for each output");

  const Index panel_width = 2 * runtime.isa.lanes;
  Matrix& matrix = runtime.matrices.emplace_back();
  matrix.number = runtime.matrices.size() - 1, matrix.gated = gated;
  matrix.inputs = inputs, matrix.outputs = gated ? columns / 2 : columns;
  matrix.panels = round_up(ceil_div(columns, panel_width), 2);
  matrix.padded_inputs = round_up(inputs, kInputPadding);
  allocate(runtime, matrix, storage);
  if (!bias.empty()) {
    matrix.bias = runtime.activations.floats(matrix.panels * panel_width);
    write_bias(runtime.isa, matrix, 0, bias);
  }
  Index first = 0;
  for (const MatrixPart& part : parts) {
    write_weights(runtime, matrix, first, part);
    first += part.outputs;
  }
  return matrix;
}

void write_weights(Runtime& runtime, const Matrix& matrix, Index first, const MatrixPart& part) {
  require_outputs(matrix, first, part.outputs);
  // In the order of Storage.
  constexpr decltype(&pack_outputs<uint32_t, Storage::f32>) by_storage[] = {pack_outputs<uint32_t, Storage::f32>,
                                                                            pack_outputs<uint16_t, Storage::f16>,
                                                                            pack_outputs<uint16_t, Storage::bf16>};
  runtime.pool.for_each(ceil_div(part.outputs, kPackedTogether), [&](Index item, int) {
    by_storage[int(matrix.storage)](runtime.isa, matrix, first, part, item * kPackedTogether);
  });
}

void write_bias(const Isa& isa, const Matrix& matrix, Index first, const std::vector<float>& bias) {
  require(matrix.bias, "a matrix has no bias");
  require_outputs(matrix, first, bias.size());
  for (float value : bias) matrix.bias[column_of(isa, matrix, first++)] = value;
}

Index reserve_band(Runtime& runtime, const Matrix& matrix) {
  // A band of input rows stays in the second-level cache while the weights stream past it.
  constexpr Index kBandBytes = 200 << 10, kFewestBandRows = 24;
  const Index row_bytes = matrix.padded_inputs * (runtime.precision == Precision::bf16_dot ? 2 : 4);
  const Index rows =
      round_up(std::clamp(kBandBytes / row_bytes, kFewestBandRows, kMostBandRows), runtime.isa.tile_rows);
  runtime.reserve_scratch((rows + 1) * matrix.padded_inputs);
  return rows;
}

Index band_height(const Isa& isa, Index rows, Index most_rows) {
  return round_up(ceil_div(rows, ceil_div(rows, most_rows)), isa.tile_rows);
}

void widen_matrix(Runtime& runtime, Matrix& matrix) {
  require(runtime.precision == Precision::f32, "bf16 arithmetic needs bf16 weights");
  if (matrix.storage == Storage::f32) return;
  const Matrix narrow = matrix;
  const auto widen_one = narrow.storage == Storage::bf16 ? widen_panel<Storage::bf16> : widen_panel<Storage::f16>;
  allocate(runtime, matrix, Storage::f32);
  runtime.pool.for_each(matrix.panels, [&](Index panel, int) {
    widen_one(reinterpret_cast<const uint16_t*>(narrow.data + panel * narrow.panel_bytes), narrow.inputs,
              2 * runtime.isa.lanes, reinterpret_cast<float*>(matrix.data + panel * matrix.panel_bytes));
  });
  give_back(narrow.data, narrow.panels * narrow.panel_bytes);
}

void add_matrix_row(const Isa& isa, const Matrix& matrix, Index output, float* to) {
  const Index panel_width = 2 * isa.lanes, column = output % panel_width;
  const char* panel = matrix.data + output / panel_width * matrix.panel_bytes;
  for (Index input = 0; input < matrix.inputs; input++) {
    const Index place = place_in_panel(matrix.storage, panel_width, column, input);
    to[input] += matrix.storage == Storage::f32
                     ? reinterpret_cast<const float*>(panel)[place]
                     : widen(reinterpret_cast<const uint16_t*>(panel)[place], matrix.storage);
  }
}

}  // namespace infer
