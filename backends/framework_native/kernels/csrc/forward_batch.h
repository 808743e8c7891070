// What changes from one step to the next.
#pragma once

#include <algorithm>
#include <vector>

#include "isa.h"

namespace infer {

class Adapter;

// Vectors that stand in for the embeddings of consecutive tokens. Each may be followed by more levels of that width.
struct Embedded {
  Index position, rows, width;
  const float* vectors;
};

// Consecutive tokens of one sequence.
struct Chunk {
  Index first_position;
  std::vector<int32_t> tokens;
  std::vector<std::vector<int32_t>> tables;  // one for each cache group
  std::vector<Embedded> embedded = {};
  const Adapter* adapter = nullptr;

  // Both are null where the token's own embedding is meant.
  const Embedded* embedded_at(Index position) const {
    for (const Embedded& each : embedded) {
      if (each.position <= position && position < each.position + each.rows) return &each;
    }
    return nullptr;
  }
  const float* vector_at(Index position) const {
    const Embedded* own = embedded_at(position);
    return own ? own->vectors + (position - own->position) * own->width : nullptr;
  }
};

constexpr Index kRopeAxes = 3;

// The chunks' tokens, in order, are the rows of the activations.
struct ForwardBatch {
  struct Row {
    const Chunk* chunk;
    Index token, position;
  };

  // The rows that use one adapter, in order.
  struct Group {
    const Adapter* adapter;
    std::vector<int32_t> rows;
  };

  ForwardBatch(const std::vector<Chunk>& chunks, const std::vector<Index>& selected)
      : chunks(chunks), selected(selected) {
    for (const Chunk& chunk : chunks) {
      first_rows.push_back(rows.size());
      Index position = chunk.first_position;
      for (int32_t token : chunk.tokens) rows.push_back({&chunk, token, position++});
    }
    for (size_t row = 0; row < rows.size(); row++) add_row(groups, rows[row].chunk->adapter, row);
    for (size_t row = 0; row < selected.size(); row++) {
      if (size_t(selected[row]) < rows.size()) add_row(selected_groups, rows[selected[row]].chunk->adapter, row);
    }
  }

  const std::vector<Chunk>& chunks;
  const std::vector<Index>& selected;
  std::vector<Row> rows;
  std::vector<Index> first_rows;  // of each chunk
  std::vector<Group> groups, selected_groups;
  std::vector<int32_t> rope_offsets;  // [row][kRopeAxes], which M-RoPE adds to positions; empty: all zero

 private:
  static void add_row(std::vector<Group>& groups, const Adapter* adapter, int32_t row) {
    if (!adapter) return;
    const auto own = std::find_if(groups.begin(), groups.end(), [&](auto& group) { return group.adapter == adapter; });
    (own == groups.end() ? groups.emplace_back(Group{adapter, {}}) : *own).rows.push_back(row);
  }
};

}  // namespace infer
