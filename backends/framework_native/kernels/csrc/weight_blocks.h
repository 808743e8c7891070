// The forms of one block of weights: a panel's columns, by kBlockInputs inputs. vector/ reads what these write.
#pragma once

#include "isa.h"

namespace infer {

constexpr Index kMostPanelWidth = 32;

// Where a weight lies in a plain block, in elements.
constexpr Index place_in_block(Storage storage, Index panel_width, Index column, Index input) {
  if (storage == Storage::bf16) return (input / 2 * panel_width + column) * 2 + input % 2;
  return input * panel_width + column;
}

// `count` values of a floating-point array, `stride` apart from `first` on.
void widen(const void* values, Storage storage, Index first, Index stride, Index count, float* to);

// Writes a plain bf16 block as one of a compact matrix's, which are counted over all its panels.
void compact_block(const Isa& isa, const uint16_t* plain, const Matrix& matrix, Index block);

}  // namespace infer
