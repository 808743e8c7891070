// What changes from one step to the next.
#pragma once

#include <vector>

#include "isa.h"

namespace infer {

// Vectors that stand in for the embeddings of consecutive tokens.
struct Embedded {
  Index position, rows, width;
  const float* vectors;
};

// Consecutive tokens of one sequence.
struct Chunk {
  Index first_position;
  std::vector<int32_t> tokens;
  std::vector<int32_t> blocks;
  std::vector<Embedded> embedded = {};

  // Null where the token's own embedding is meant.
  const float* vector_at(Index position) const {
    for (const Embedded& each : embedded) {
      const Index row = position - each.position;
      if (0 <= row && row < each.rows) return each.vectors + row * each.width;
    }
    return nullptr;
  }
};

// The chunks' tokens, in order, are the rows of the activations.
struct Step {
  struct Row {
    const Chunk* chunk;
    Index token, position;
  };

  Step(const std::vector<Chunk>& chunks, const std::vector<Index>& selected) : chunks(chunks), selected(selected) {
    for (const Chunk& chunk : chunks) {
      Index position = chunk.first_position;
      for (int32_t token : chunk.tokens) rows.push_back({&chunk, token, position++});
    }
  }

  const std::vector<Chunk>& chunks;
  const std::vector<Index>& selected;
  std::vector<Row> rows;
};

}  // namespace infer
