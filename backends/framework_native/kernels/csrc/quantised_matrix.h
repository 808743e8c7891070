// Packing quantised weights into panels, and reading them back. quantised_layout.h has the layout.
#pragma once

#include "quantised_layout.h"
#include "runtime.h"

namespace infer {

constexpr Index size_of(Storage storage) { return storage == Storage::f32 ? 4 : (storage == Storage::int8 ? 1 : 2); }

// One number for each group of each output, [outputs][groups]. If int8, they are times `outer`'s f16 for each
// superblock.
struct PartFactors {
  const void* inner = nullptr;
  Storage storage = Storage::f32;
  const uint16_t* outer = nullptr;
};

// What the parts of a quantised matrix share.
struct Scheme {
  Codes codes;
  Index group_size;  // a multiple of kLineInputs, or all the inputs
  int zero = 0;
  std::vector<float> table = {};
  float unit = 1;                   // of which every level is a multiple that fits int8; 0: there is none
  std::vector<int32_t> order = {};  // the input that each column of codes multiplies; empty: its own
};

struct QuantisedPart {
  const uint8_t* codes;  // [outputs][inputs]
  Index outputs;
  PartFactors scales, minima = {}, zeros = {};
};

// Gives the matrix its layout and its memory, for factors that are stored like those of `like`.
void allocate_quantised(Runtime& runtime, Matrix& matrix, const Scheme& scheme, const QuantisedPart& like);

// Writes one superblock of one of the panels' columns, from that output of the part.
void write_superblock(const Isa& isa, const Matrix& matrix, Index column, Index superblock, const QuantisedPart& part,
                      Index output, Index group_size);

// The same for an int8 matrix, from a superblock of floats that is padded with zeros. It rounds them.
void round_superblock(const Isa& isa, const Matrix& matrix, Index column, Index superblock, const float* weights);

// Adds a column's weights to `to`.
void add_quantised_column(const Isa& isa, const Matrix& matrix, Index column, float* to);

}  // namespace infer
