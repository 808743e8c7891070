// How a quantised matrix's panels lie in memory. As in isa.h, this is plain data.
//
// A weight is (level - zero) * scale - minimum. Each run of 32 inputs, or of 16 where groups are that short, has a sum
// of its own, of inputs times levels. Those sums are scaled, and added in input order.
#pragma once

#include "isa.h"

namespace infer {

// A panel is a row of superblocks of this many inputs. The last may have fewer blocks.
constexpr Index kSuperblockInputs = 256;
// Codes lie in lines of this many inputs.
constexpr Index kLineInputs = 16;
constexpr Index kMostRuns = kSuperblockInputs / kLineInputs;
// A band's row takes up to this many floats for each superblock: its inputs, and three numbers for each run.
constexpr Index kSuperblockWords = kSuperblockInputs + 3 * kMostRuns;
// Matmuls read up to this many vectors past a matrix's end, and drop what they make of them.
constexpr Index kOverrunVectors = 64;

// A column's codes fill one 32-bit word of a vector. A word has four consecutive inputs, a quad, one in each byte.
// Codes of under 8 bits share a word between two quads, the first in the low nibbles, and keep their higher bits apart:
// a word of those serves a line of 6-bit codes or a block of 5-bit ones, with the first quad's lowest in each byte.
enum class Codes { int4, int5, int6, int8, e4m3, table };
constexpr int kCodeBits[] = {4, 5, 6, 8, 8, 4};

// Where a superblock has a number for each group and column, in bytes from its start.
struct FactorPlaces {
  Storage storage = Storage::f32;
  Index inner = -1;  // [groups][columns]; -1: it has none
  Index outer = -1;  // [columns] in f16, by which int8 ones are multiplied
};

struct Superblock {
  Index lines, groups;
  FactorPlaces scales, minima, zeros;
  Index codes, high_bits, bytes;
};

struct Quantisation {
  Codes codes;
  Index run_inputs, group_inputs;  // powers of two
  int zero;                        // of every group, besides its own
  Superblock whole, last;
  const int32_t* order;  // the input that each code multiplies; null: its own
  // For codes into a table: its levels as floats, as bf16 twice over, and as `zero` plus a multiple of `unit`.
  float levels[16];
  uint16_t bf16_levels[32];
  uint8_t integer_levels[16];
  float unit;
};

}  // namespace infer
