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

template <class Element>
void pack_column(const Matrix& matrix, Index panel_width, Index column, const MatrixPart& part, Index output) {
  const Element* from = static_cast<const Element*>(part.data) + output * part.output_stride;
  Element* panel = reinterpret_cast<Element*>(matrix.data + column / panel_width * matrix.panel_bytes);
  column %= panel_width;
  for (Index input = 0; input < matrix.inputs; input++) {
    panel[place_in_panel(matrix.storage, panel_width, column, input)] = from[input * part.input_stride];
  }
}

float widen(uint16_t bits, Storage storage) {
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

}  // namespace

Matrix pack_matrix(Runtime& runtime, const std::vector<MatrixPart>& parts, Index inputs, Storage storage, bool gated,
                   const std::vector<float>& bias) {
  require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs), "a gate and its up must match");
  require(runtime.precision == Precision::f32 || storage == Storage::bf16, "bf16 arithmetic needs bf16 weights");
  Index columns = 0;
  for (const MatrixPart& part : parts) columns += part.outputs;
  require(bias.empty() || Index(bias.size()) == columns, "a bias needs one value for each output");

  const Index lanes = runtime.isa.lanes, panel_width = 2 * lanes;
  Matrix matrix;
  matrix.storage = storage, matrix.gated = gated;
  matrix.inputs = inputs, matrix.outputs = gated ? columns / 2 : columns;
  matrix.panels = round_up(ceil_div(columns, panel_width), 2);
  matrix.padded_inputs = round_up(inputs, kInputPadding);
  matrix.panel_bytes = matrix.padded_inputs * panel_width * (storage == Storage::f32 ? 4 : 2);
  constexpr Index kLeadIn = 64;  // products read a little before the first weight
  matrix.data = runtime.weights.bytes(kLeadIn + matrix.panels * matrix.panel_bytes) + kLeadIn;
  if (!bias.empty()) matrix.bias = runtime.activations.floats(matrix.panels * panel_width);

  const auto pack = storage == Storage::f32 ? pack_column<uint32_t> : pack_column<uint16_t>;
  Index first = 0;
  for (const MatrixPart& part : parts) {
    runtime.pool.for_each(part.outputs, [&](Index output, int) {
      const Index column = gated ? output / lanes * panel_width + (first ? lanes : 0) + output % lanes : first + output;
      pack(matrix, panel_width, column, part, output);
      if (matrix.bias) matrix.bias[column] = bias[first + output];
    });
    first += part.outputs;
  }
  return matrix;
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
