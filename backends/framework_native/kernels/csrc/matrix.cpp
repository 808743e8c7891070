#include "matrix.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "cpu.h"
#include "weight_blocks.h"

namespace infer {
namespace {

using PlainBlock = uint16_t[kBlockInputs * kMostPanelWidth];

Index blocks_in_panel(const Matrix& matrix) { return matrix.padded_inputs / kBlockInputs; }

// Blocks are counted over all the panels.
char* block_at(const Matrix& matrix, Index block) { return matrix.data + block * matrix.block_bytes; }

// A floating-point block as plain values, which lie in `room` if they had to be restored.
void* plain_block(const Isa& isa, const Matrix& matrix, Index block, PlainBlock& room) {
  if (!matrix.tables) return block_at(matrix, block);
  isa.restore_block(matrix, block, reinterpret_cast<char*>(room));
  return room;
}

void require_outputs(const Matrix& matrix, Index first, Index count) {
  require(0 <= first && first + count <= matrix.outputs * (1 + matrix.gated), "a matrix has no such outputs");
}

// One output's weights in a checkpoint, and the column of its panel that they go to.
struct Source {
  const MatrixPart* part;
  Index start, column;
};

template <class Element, Storage S>
void copy_column(const Source& source, Index first, Index count, Index panel_width, void* block) {
  const Index stride = source.part->input_stride;
  const Element* from = static_cast<const Element*>(source.part->data) + source.start + first * stride;
  Element* to = static_cast<Element*>(block) + place_in_block(S, panel_width, source.column, 0);
  if (S == Storage::bf16 && stride == 1 && count == kBlockInputs) {
    for (Index input = 0; input < kBlockInputs; input += 2) std::memcpy(to + input * panel_width, from + input, 4);
    return;
  }
  for (size_t input = 0; input < size_t(count); input++)
    to[place_in_block(S, panel_width, 0, input)] = from[input * stride];
}

void round_panel(const Isa& isa, const Matrix& matrix, Index panel, std::span<const Source> sources) {
  for (const auto& [part, start, column] : sources) {
    for (Index first = 0; first < matrix.inputs; first += kSuperblockInputs) {
      const Index count = std::min(kSuperblockInputs, matrix.inputs - first);
      float weights[kSuperblockInputs] = {};
      widen(part->data, part->storage, start + first * part->input_stride, part->input_stride, count, weights);
      round_superblock(isa, matrix, panel * 2 * isa.lanes + column, first / kSuperblockInputs, weights);
    }
  }
}

void write_panel(const Isa& isa, const Matrix& matrix, Index panel, std::span<const Source> sources) {
  // In the order of Storage.
  constexpr decltype(&copy_column<uint32_t, Storage::f32>) by_storage[] = {
      copy_column<uint32_t, Storage::f32>, copy_column<uint16_t, Storage::f16>, copy_column<uint16_t, Storage::bf16>};
  const Index panel_width = 2 * isa.lanes;
  Index block = panel * blocks_in_panel(matrix);
  for (Index first = 0; first < matrix.inputs; first += kBlockInputs, block++) {
    const Index count = std::min(kBlockInputs, matrix.inputs - first);
    PlainBlock room;
    const bool all_new = matrix.tables && count == kBlockInputs && Index(sources.size()) == panel_width;
    void* const plain = all_new ? room : plain_block(isa, matrix, block, room);
    for (const Source& source : sources) by_storage[int(matrix.storage)](source, first, count, panel_width, plain);
    if (matrix.tables) compact_block(isa, room, matrix, block);
  }
}

// The parts replace the outputs from `first` on. One thread writes each panel, once.
void write_parts(Runtime& runtime, const Matrix& matrix, Index first, std::span<const MatrixPart> parts) {
  const Index panel_width = 2 * runtime.isa.lanes;
  std::vector<std::vector<Source>> by_panel(matrix.panels);
  for (const MatrixPart& part : parts) {
    require_outputs(matrix, first, part.outputs);
    require(part.storage < Storage::int8 && (matrix.storage == Storage::int8 || part.storage == matrix.storage),
            "a part is not stored like its matrix");
    for (Index output = 0; output < part.outputs; output++) {
      const Index column = column_of(runtime.isa, matrix, first++);
      by_panel[column / panel_width].push_back({&part, output * part.output_stride, column % panel_width});
    }
  }
  const StandardFloats floats;
  const auto write = matrix.storage == Storage::int8 ? round_panel : write_panel;
  runtime.pool.for_each(matrix.panels, [&](Index panel, int) {
    if (!by_panel[panel].empty()) write(runtime.isa, matrix, panel, by_panel[panel]);
  });
}

void allocate(Runtime& runtime, Matrix& matrix, Storage storage) {
  constexpr Index kLeadIn = 64;  // matmuls read a little before the first weight
  const Index vector = 4 * runtime.isa.lanes, blocks = matrix.panels * blocks_in_panel(matrix);
  const bool compact = storage == Storage::bf16;
  // In the order of Storage.
  const Index vectors[] = {2 * kBlockInputs, kBlockInputs, kBlockInputs / 4 * 3};
  matrix.storage = storage, matrix.block_bytes = vectors[int(storage)] * vector;
  matrix.panel_bytes = blocks_in_panel(matrix) * matrix.block_bytes, matrix.row_words = matrix.padded_inputs;
  matrix.tables = compact ? reinterpret_cast<uint8_t*>(runtime.weights.bytes(blocks * kTableBytes)) : nullptr;
  matrix.spills = compact ? reinterpret_cast<uint8_t*>(runtime.spills.bytes(blocks * matrix.block_bytes / 3)) : nullptr;
  matrix.data = runtime.weights.bytes(kLeadIn + blocks * matrix.block_bytes) + kLeadIn;
}

// With its shape and its bias, and no weights yet.
template <class Part>
Matrix& new_matrix(Runtime& runtime, const std::vector<Part>& parts, Index inputs, bool gated,
                   const std::vector<float>& bias) {
  require(!parts.empty() && inputs > 0, "a matrix needs weights");
  require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs), "a gate and its up must match");
  Index columns = 0;
  for (const Part& part : parts) columns += part.outputs;
  require(bias.empty() || Index(bias.size()) == columns, "a bias needs one value for each output");

  const Index panel_width = 2 * runtime.isa.lanes;
  Matrix& matrix = runtime.matrices.emplace_back();
  matrix.number = runtime.matrices.size() - 1, matrix.gated = gated;
  matrix.inputs = inputs, matrix.outputs = gated ? columns / 2 : columns;
  matrix.panels = round_up(ceil_div(columns, panel_width), 2);
  matrix.padded_inputs = round_up(inputs, kBlockInputs);
  if (!bias.empty()) {
    matrix.bias = runtime.activations.floats(matrix.panels * panel_width);
    write_bias(runtime.isa, matrix, 0, bias);
  }
  return matrix;
}

// Whole pages go back to the system, and the ragged ends, which share theirs, are zeroed by hand.
void clear(char* start, Index count) {
  const Index edge = std::min<Index>(count, sysconf(_SC_PAGESIZE));
  std::memset(start, 0, edge), std::memset(start + count - edge, 0, edge);
  give_back(start, count);
}

}  // namespace

Index column_of(const Isa& isa, const Matrix& matrix, Index output) {
  if (!matrix.gated) return output;
  const Index within = output % matrix.outputs;
  return (within / isa.lanes * 2 + output / matrix.outputs) * isa.lanes + within % isa.lanes;
}

Matrix& pack_matrix(Runtime& runtime, const std::vector<MatrixPart>& parts, Index inputs, bool gated,
                    const std::vector<float>& bias, bool is_exact) {
  const Storage storage = runtime.is_int8() && !is_exact ? Storage::int8 : parts.at(0).storage;
  require(is_exact ? storage == Storage::f32
                   : runtime.precision == Precision::f32 || storage == Storage::bf16 || storage == Storage::int8,
          "bf16 arithmetic needs bf16 weights");
  Matrix& matrix = new_matrix(runtime, parts, inputs, gated, bias);
  if (storage == Storage::int8) {
    matrix.storage = storage;
    allocate_quantised(runtime, matrix, {Codes::int8, kBlockInputs, 128}, {nullptr, 0, {&matrix, Storage::bf16}});
  } else {
    const bool widens = storage != Storage::bf16 && runtime.float_precision != Precision::f32;
    matrix.precision = widens ? Precision::bf16_rounded : runtime.float_precision;
    allocate(runtime, matrix, storage);
  }
  write_parts(runtime, matrix, 0, parts);
  return matrix;
}

Matrix& pack_quantised(Runtime& runtime, const Scheme& scheme, const std::vector<QuantisedPart>& parts, Index inputs,
                       bool gated, const std::vector<float>& bias) {
  const Isa& isa = runtime.isa;
  Matrix& matrix = new_matrix(runtime, parts, inputs, gated, bias);
  matrix.storage = Storage::quantised;
  allocate_quantised(runtime, matrix, scheme, parts[0]);
  std::vector<std::pair<const QuantisedPart*, Index>> by_column(matrix.panels * 2 * isa.lanes);
  Index first = 0;
  for (const QuantisedPart& part : parts) {
    for (auto factors : {&QuantisedPart::scales, &QuantisedPart::minima, &QuantisedPart::zeros}) {
      const PartFactors &own = part.*factors, &like = parts[0].*factors;
      require(!own.inner == !like.inner && own.storage == like.storage && !own.outer == !like.outer,
              "a part is not stored like its matrix");
    }
    for (Index output = 0; output < part.outputs; output++)
      by_column[column_of(isa, matrix, first++)] = {&part, output};
  }
  runtime.pool.for_each(matrix.panels, [&](Index panel, int) {
    for (Index column = panel * 2 * isa.lanes; column < (panel + 1) * 2 * isa.lanes; column++) {
      const auto [part, output] = by_column[column];
      for (Index superblock = 0; part && superblock * kSuperblockInputs < inputs; superblock++) {
        write_superblock(isa, matrix, column, superblock, *part, output, std::min(scheme.group_size, inputs));
      }
    }
  });
  return matrix;
}

Matrix& join_matrices(Runtime& runtime, const std::vector<const Matrix*>& pieces, bool gated,
                      const std::vector<float>& bias) {
  std::vector<Matrix> parts;
  for (const Matrix* piece : pieces) {
    require(piece->inputs == pieces[0]->inputs && !piece->gated && !piece->bias && !piece->pieces,
            "a mixed matrix's pieces must be plain, and share their inputs");
    parts.push_back(*piece);
  }
  Matrix& matrix = new_matrix(runtime, parts, parts.at(0).inputs, gated, bias);
  matrix.storage = Storage::mixed, matrix.precision = parts[0].precision;
  matrix.pieces = runtime.pieces.emplace_back(pieces).data(), matrix.piece_count = pieces.size();
  matrix.data = parts[0].data, matrix.panel_bytes = parts[0].panel_bytes;
  for (const Matrix& part : parts) matrix.row_words += part.row_words;
  return matrix;
}

void write_weights(Runtime& runtime, const Matrix& matrix, Index first, const MatrixPart& part) {
  write_parts(runtime, matrix, first, {&part, 1});
}

void write_bias(const Isa& isa, const Matrix& matrix, Index first, const std::vector<float>& bias) {
  require(matrix.bias, "a matrix has no bias");
  require_outputs(matrix, first, bias.size());
  for (float value : bias) matrix.bias[column_of(isa, matrix, first++)] = value;
}

Index reserve_band(Runtime& runtime, const Matrix& matrix) {
  // A band of input rows stays in the second-level cache while the weights stream past it. Beside bf16 dot products
  // restoring weights costs more, so more rows share it; processors that have them have a megabyte or more.
  const bool is_tall = matrix.precision == Precision::bf16_dot && matrix.storage == Storage::bf16;
  const Index bytes = (is_tall ? 340 : 200) << 10, most = is_tall ? kMostBandRows : 96;
  // Quantised weights cost less to read again, unless they are restored as float32.
  const Index fewest = is_tall ? 96 : (matrix.precision >= Precision::bf16_dot ? 36 : 48);
  const Index row_bytes = matrix.padded_inputs * (matrix.precision >= Precision::bf16_dot ? 2 : 4);
  const Index rows = round_up(std::clamp(bytes / row_bytes, fewest, most), runtime.isa.tile_rows);
  runtime.reserve_scratch((rows + 1 + runtime.isa.lanes) * matrix.row_words);
  return rows;
}

Index band_height(const Runtime& runtime, Index rows, Index most_rows, Index panels) {
  // Every band restores each panel, and every thread that works on a band fills it. This many make those costs equal.
  const Index threads = runtime.pool.size(), balanced = std::sqrt(threads * rows / (12.0 * panels));
  Index bands = std::max(ceil_div(rows, most_rows), balanced);
  if (bands > threads && bands >= 4 * (round_up(bands, threads) - bands)) bands = round_up(bands, threads);
  const Index height = ceil_div(rows, bands);
  return height > 8 * runtime.isa.tile_rows ? height : round_up(height, runtime.isa.tile_rows);
}

Index panels_per_task(const Runtime& runtime, const Matrix& matrix, Index bands) {
  if (matrix.pieces && matrix.gated) return 2;  // which make one panel of each piece
  const Index tasks = bands * matrix.panels / 2, threads = runtime.pool.size();
  const Index idle = round_up(tasks, threads) - tasks;
  return threads > 1 && (tasks < 4 * threads || 16 * idle > tasks) ? 1 : 2;
}

void widen_matrix(Runtime& runtime, Matrix& matrix) {
  require(runtime.precision == Precision::f32, "only float32 arithmetic takes float32 weights");
  require(matrix.storage < Storage::int8, "quantised weights cannot be widened");
  if (matrix.storage == Storage::f32) return;
  const Matrix narrow = matrix;
  const Index panel_width = 2 * runtime.isa.lanes;
  allocate(runtime, matrix, Storage::f32);
  runtime.pool.for_each(matrix.panels, [&](Index panel, int) {
    for (Index block = panel * blocks_in_panel(matrix); block < (panel + 1) * blocks_in_panel(matrix); block++) {
      PlainBlock room;
      const void* plain = plain_block(runtime.isa, narrow, block, room);
      float* to = reinterpret_cast<float*>(block_at(matrix, block));
      for (Index input = 0; input < kBlockInputs; input++, to += panel_width) {
        const auto place = [&](Index column) { return place_in_block(narrow.storage, panel_width, column, input); };
        widen(plain, narrow.storage, place(0), place(1) - place(0), panel_width, to);
      }
    }
  });
  give_back(narrow.data, narrow.panels * narrow.panel_bytes);
}

void release_matrix(const Matrix& matrix) {
  require(matrix.storage <= Storage::int8, "quantised weights could not be written again");
  const Index blocks = matrix.panels * blocks_in_panel(matrix);
  clear(matrix.data, matrix.panels * matrix.panel_bytes);
  if (!matrix.tables) return;
  clear(reinterpret_cast<char*>(matrix.tables), blocks * kTableBytes);
  clear(reinterpret_cast<char*>(matrix.spills), blocks * matrix.block_bytes / 3);
}

void add_matrix_row(const Isa& isa, const Matrix& matrix, Index output, float* to) {
  if (matrix.quantisation) return add_quantised_column(isa, matrix, output, to);
  const Index panel_width = 2 * isa.lanes, column = output % panel_width;
  Index block = output / panel_width * blocks_in_panel(matrix);
  for (Index first = 0; first < matrix.inputs; first += kBlockInputs, block++) {
    const Index count = std::min(kBlockInputs, matrix.inputs - first);
    PlainBlock room;
    const void* plain = plain_block(isa, matrix, block, room);
    for (Index input = 0; input < count; input++) {
      float weight;
      widen(plain, matrix.storage, place_in_block(matrix.storage, panel_width, column, input), 1, 1, &weight);
      to[first + input] += weight;
    }
  }
}

}  // namespace infer
