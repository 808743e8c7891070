// Low-rank adapters: their weights, and the work that they add to a matmul. They are never merged into a matrix.
#pragma once

#include <unordered_map>

#include "forward_batch.h"
#include "matrix.h"

namespace infer {

class Adapter {
 public:
  struct LoraDelta {
    const float* down;
    Index rank_blocks;
    std::vector<HalfStrip> up;
  };

  explicit Adapter(const Runtime& runtime) : isa(runtime.isa) {}

  // Float32 in row order: `down` is [ranks][inputs], and `up` is [outputs of all the parts][ranks].
  void add(const Matrix& matrix, const float* down, const float* up, Index ranks);
  const LoraDelta* find(const Matrix& matrix) const;

 private:
  const Isa& isa;
  Arena arena;
  std::unordered_map<Index, LoraDelta> deltas;  // by their matrix's number
};

// Multiplies the rows that use an adapter by its `down`, which the matmul then needs.
class LoraShrink {
 public:
  LoraShrink(Runtime& runtime, const std::vector<ForwardBatch::Group>& groups, const Matrix& matrix, Rows input,
             const Norm& norm);

  // Of the rows from `first` up to `last`.
  std::vector<AdaptedRows> within(Index first, Index last) const;

 private:
  std::vector<AdaptedRows> adapted;
};

}  // namespace infer
