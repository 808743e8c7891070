// The boundary between portable code and the code in vector/, which is compiled once per instruction set.
//
// Only plain data crosses it. An inline function defined here would be compiled for every instruction set, and the
// linker could hand the AVX-512 copy to a machine without AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

namespace infer {

using Index = std::ptrdiff_t;

// Attention sums over fixed spans of absolute positions. Changing this changes the bits of every result.
constexpr Index kSpan = 128;
// Every row is padded to a multiple of this many floats, the widest that any kernel reads or writes at once.
constexpr Index kRowPadding = 64;
// Weights lie in blocks of this many inputs on every instruction set, and the last is padded with zeros.
constexpr Index kBlockInputs = 32;
// The entries in a compact block's table.
constexpr Index kTableBytes = 16;
// 1.5 * 2^23: adding it leaves the nearest integer in the low bits.
constexpr float kRounder = 12582912.0f;
// A multiple of every instruction set's tile height.
constexpr Index kMostBandRows = 264;
// Rows that a tile multiplies are interleaved, this many floats of each in turn, so that every offset is a constant.
constexpr Index kLineWords = 16;
// How far ahead of their use weights are fetched. Less leaves memory idle once several cores share it.
constexpr Index kWeightsAhead = 8 << 10;
// A row of span scores has room for one vector stored from its last position.
constexpr Index kScoreStride = kSpan + 16;

// int8 is floats that were rounded to 8 bits here. It is laid out like a checkpoint's quantised weights.
enum class Storage { f32, f16, bf16, int8, quantised, mixed };
enum class Activation { none, silu, gelu_tanh, relu, relu2, gelu, clamped_swiglu };

// How a matmul sees its input: as it is, rounded to bf16 but kept as float, packed for bf16 dot products, or rounded
// to 8 bits and packed for dot products of two or of four.
enum class Precision { f32, bf16_rounded, bf16_dot, int8_pairs, int8_quads };

struct Norm {
  const float* weight = nullptr;  // null: no norm
  const float* bias = nullptr;
  float epsilon = 0;
  bool centered = false;  // LayerNorm rather than RMSNorm
  Index width = 0;
};

struct Quantisation;  // in quantised_layout.h

// Weights in panels two vectors wide. A panel lists its columns input by input;
// bf16 keeps two consecutive inputs in each 32-bit word. A gated panel is one vector of gate and one of up.
//
// A bf16 matrix is compact: exact, in 12 bits. The high bytes in a block, which are a sign and most of an exponent,
// seldom take more than 16 values. So four vectors become two of low bytes and one of 4-bit codes into the block's
// ascending table. Where a table starts out of order, the codes are half of each byte, and `spills` has the other.
struct Matrix {
  char* data = nullptr;
  uint8_t *tables = nullptr, *spills = nullptr;  // null unless compact
  float* bias = nullptr;                         // in panel order; null: none
  Storage storage = Storage::f32;
  Index inputs = 0, padded_inputs = 0, outputs = 0;
  Index panels = 0, panel_bytes = 0, block_bytes = 0;
  bool gated = false;
  Index number = 0;  // among its runtime's matrices
  Precision precision = Precision::f32;
  Index row_words = 0;                         // the room that a row of its inputs has in a band, in floats
  const Quantisation* quantisation = nullptr;  // null unless int8 or quantised
  // If mixed, the matrices whose outputs follow one another in it. `data` and `panel_bytes` then only guide prefetches.
  const Matrix* const* pieces = nullptr;
  Index piece_count = 0;
};

// An adapter adds (input x down) x up to a matmul. `down` is kept in blocks of [inputs][kRankBlock].
constexpr Index kRankBlock = 16;

// What `up` has for the first or the second vector of both of a strip's panels. Other ranks would add only zeros.
struct HalfStrip {
  const float* weights;  // [ranks][2][lanes]
  Index first_rank, ranks;
};

// The rows of a band that use one adapter.
struct AdaptedRows {
  const HalfStrip* up;  // two for each strip
  const int32_t* rows;  // counted from the step's first
  Index count;
  const float* shrunk;  // for each of `rows`, its input x down
  Index shrunk_stride;
};

// Some rows of input, normed and laid out for the tiles that will multiply them.
struct Band {
  float* data;  // room for rows + 1 + lanes rows of its matrix: the rows, a normed one, a restored panel
  Index rows;
  const Matrix* matrix;
};

// A band times one strip (two neighbouring panels) of a matrix, or one of its panels.
struct MatmulTask {
  const Matrix* matrix;
  Index first_panel, panels;
  Band band;
  Activation activation;
  const float* residual;  // null: none; has the output's stride
  float* output;
  Index output_stride;
  const AdaptedRows* adapted = nullptr;
  Index adapters = 0, first_row = 0;
};

// One KV head of one layer. In a block, keys are [head_dim][block_size], then values [block_size][head_dim].
// Latents take the place of both, as [block_size][2 * head_dim].
struct CacheHead {
  char* data;
  Index unit_bytes, block_size, head_dim;
  Storage storage;
  bool paired;  // for bf16 dot products: keys are [head_dim / 2][block_size][2]
};

// The attention of consecutive tokens over one span. A row is one query head of one token; each gets a partial
// result: `padded_head_dim` unnormalised outputs, then the largest score, then the sum of weights.
struct SpanTask {
  CacheHead cache;
  const int32_t* blocks;
  Index span, first_position, tokens, group, window;
  float scale, softcap;  // 0: no cap
  const float* queries;  // lines of kLineWords words, [line][tokens * group], as stage_query leaves them
  float* scores;         // scratch, [tile_rows][kScoreStride]
  float* partials;
  Index padded_head_dim, partial_stride;
  const char *const *ahead, *const *ahead_end;  // heads of blocks that later spans will read, to be fetched meanwhile
  // With latents, how much of each is the value. Queries are then [dimension][rows, padded to kLineWords], and
  // `scores` has room for every row.
  Index latent;
  float* widened;        // scratch for tile_rows latents, or for a span of values in bf16
  Index seen_until = 0;  // every token sees up to this position, even past its own
};

// One token of a short convolution, on `count` of its channels.
struct ConvTask {
  const float *input, *weights, *bias;  // the input's three parts, and the taps, are `channels` apart
  Index channels, count, earlier;
  float* history;  // [earlier][count], the oldest first; it moves on by this token
  float* output;
};

constexpr Index kScanTokens = 16;

// One head of a recurrent layer, for up to kScanTokens tokens. Each token's inputs are `stride` after the last's.
struct ScanTask {
  const float *queries, *keys, *values, *gates, *steps;
  const float* betas;  // null: Mamba-2's rule, and not the delta rule
  Index stride, tokens, key_dim, value_dim;
  float log_decay_rate, step_bias, skip;
  Norm norm;
  float* const* states;  // where the state is before each token, and after the last; neighbours may be equal
  float* staged;         // scratch, [tokens][2][key_dim]
  float* output;
  Index output_stride;
};

struct Isa {
  const char* name;
  Index lanes, tile_rows;
  // `to` may be `from`.
  void (*normalise)(const float* from, Index width, const Norm& norm, float* to);
  void (*fill_band)(const Band& band, const float* rows, Index stride, Index width, const Norm& norm);
  void (*matmul)(const MatmulTask& task);
  // Writes a compact matrix's block as plain bf16. Blocks are counted over all the panels.
  void (*restore_block)(const Matrix& matrix, Index block, char* to);
  // Rows times one block of an adapter's `down`.
  void (*shrink)(const float* rows, Index count, Index stride, Index inputs, const float* down, float* to,
                 Index to_stride);
  // Turns each head's first `width` dimensions. `angles` is width / 2 cosines, then as many sines.
  void (*rotate)(float* heads, Index count, Index head_dim, Index width, const float* angles);
  void (*scale)(const float* from, Index count, float factor, float* to);
  void (*multiply_each)(const float* from, const float* factors, Index count, float* to);
  // limit * tanh(from / limit), with room for padding. `to` may be `from`.
  void (*cap)(const float* from, Index count, float limit, float* to);
  void (*store_key_value)(const CacheHead& cache, Index block, Index offset, const float* key, const float* value);
  void (*store_latent)(const CacheHead& cache, Index block, Index offset, const float* latent);
  // One of `rows` queries, whose first line goes to `to`.
  void (*stage_query)(const CacheHead& cache, const float* query, Index rows, float* to);
  void (*attend_span)(const SpanTask& task);
  // Folds partial results into the totals of the spans before them. A total starts with a zero sum of weights.
  void (*merge_span)(float* totals, const float* partials, Index rows, Index padded_head_dim, Index stride);
  void (*convolve)(const ConvTask& task);
  // SiLU of the convolution of an input that has one part. The output may be the input.
  void (*convolve_silu)(const ConvTask& task);
  void (*scan)(const ScanTask& task);
  // from * sigmoid(gates)
  void (*gate)(const float* from, const float* gates, Index count, bool one_gate, float* to);
  // NaN if any value is.
  float (*maximum)(const float* values, Index count);
  // Lists the places of the values that reach `bar`, in order; returns how many.
  Index (*find_at_least)(const float* values, Index count, float bar, int32_t* places);
  // weights = exp((values - shift) / divisor), with room for padding; returns their sum.
  double (*exponentiate)(const float* values, Index count, float shift, float divisor, float* weights);
};

}  // namespace infer
