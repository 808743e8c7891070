// Packing weights into panels, and reading them back.
#pragma once

#include "quantised_matrix.h"
#include "runtime.h"

namespace infer {

// A checkpoint's tensor, [outputs][inputs] with strides in elements. Unless its matrix is int8, they are stored alike.
struct MatrixPart {
  const void* data;
  Storage storage;
  Index outputs, output_stride, input_stride;
};

// The parts' outputs follow one another. A gated matrix has two parts of one size: the gate, then up.
// `bias` is empty, or has a value for each output of each part.
// With `is_exact`, float32 parts are kept as they are, whatever the runtime rounds other weights to.
Matrix& pack_matrix(Runtime& runtime, const std::vector<MatrixPart>& parts, Index inputs, bool gated,
                    const std::vector<float>& bias, bool is_exact = false);
// The same for parts that store their factors alike.
Matrix& pack_quantised(Runtime& runtime, const Scheme& scheme, const std::vector<QuantisedPart>& parts, Index inputs,
                       bool gated, const std::vector<float>& bias);
// The same for parts that are matrices already, with no gate or bias. Each keeps its own layout and precision.
Matrix& join_matrices(Runtime& runtime, const std::vector<const Matrix*>& pieces, bool gated,
                      const std::vector<float>& bias);

// These replace the outputs from `first` on, counted over all the parts.
void write_weights(Runtime& runtime, const Matrix& matrix, Index first, const MatrixPart& part);
void write_bias(const Isa& isa, const Matrix& matrix, Index first, const std::vector<float>& bias);

// Where an output, counted over all the parts, lies among the panels' columns.
Index column_of(const Isa& isa, const Matrix& matrix, Index output);

// The most rows that a band of this matrix's inputs may have. It reserves the scratch space for one.
Index reserve_band(Runtime& runtime, const Matrix& matrix);
// The height at which `rows` split into even bands, where the threads have `panels` to share for each.
Index band_height(const Runtime& runtime, Index rows, Index most_rows, Index panels);

// How many panels a task takes: two, unless these bands would then leave threads idle.
Index panels_per_task(const Runtime& runtime, const Matrix& matrix, Index bands);

// Stores the same weights as float32.
void widen_matrix(Runtime& runtime, Matrix& matrix);

// Zeroes its weights, and gives their memory back until they are written again.
void release_matrix(const Matrix& matrix);

// Adds one output's weights to `to`. This is how an embedding is looked up, so a tied one is stored once.
void add_matrix_row(const Isa& isa, const Matrix& matrix, Index output, float* to);

}  // namespace infer
