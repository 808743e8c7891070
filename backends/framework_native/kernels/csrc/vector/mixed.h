// Matmuls of a matrix whose parts are stored differently. Each piece is a matrix by itself, with a band of its own.
#pragma once

#include "strip.h"

namespace infer {
namespace {

void multiply(const MatmulTask& task, StripSums& sums);

// Calls work(piece, its band, its first output).
template <class Work>
INLINE void for_each_piece(const Band& band, Work work) {
  float* data = band.data;
  Index first = 0;
  for (Index number = 0; number < band.matrix->piece_count; number++) {
    const Matrix& piece = *band.matrix->pieces[number];
    work(piece, Band{data, band.rows, &piece}, first);
    data += (band.rows + 1 + kLanes) * piece.row_words, first += piece.outputs;
  }
}

void multiply_mixed(const MatmulTask& task, StripSums& sums) {
  constexpr Index kWidth = 2 * kLanes;
  const Matrix& matrix = *task.matrix;
  const Index rows = task.band.rows, first_vector = 2 * task.first_panel, end_vector = first_vector + 2 * task.panels;
  for (Index row = 0; row < rows; row++) {
    UNROLL for (Vec& sum : sums[row]) sum = Vec{};
  }

  StripSums own;
  for_each_piece(task.band, [&](const Matrix& piece, const Band& band, Index first) {
    MatmulTask part = task;
    part.matrix = &piece, part.band = band, part.first_panel = -1, part.panels = 1;
    part.output += matrix.gated ? 0 : first, part.residual = nullptr;  // for prefetching alone
    for (Index vector = first_vector; vector < end_vector; vector++) {
      if (matrix.gated && vector % 2 != (first > 0)) continue;
      const Index start = matrix.gated ? vector / 2 * kLanes : vector * kLanes - first;  // among the piece's outputs
      for (Index at = most(start, 0), end = least(start + kLanes, piece.outputs), count; at < end; at += count) {
        if (part.first_panel != at / kWidth) part.first_panel = at / kWidth, multiply(part, own);
        count = least(end - at, kWidth - at % kWidth);
        for (Index row = 0; row < rows; row++) {
          float* const to = (float*)&sums[row][vector % 4] + (at - start);
          const float* const from = (const float*)own[row] + at % (2 * kWidth);
          count == kLanes ? store(to, load(from)) : void(__builtin_memcpy(to, from, count * sizeof(float)));
        }
      }
    }
  });
}

}  // namespace
}  // namespace infer
