// Low-rank adapters: their weights, and the work that they add to a product. They are never merged into a matrix.
#pragma once

#include <unordered_map>

#include "matrix.h"
#include "step.h"

namespace infer {

class Adapter {
 public:
  struct Correction {
    const float* down;
    Index rank_blocks;
    std::vector<HalfStrip> up;
  };

  explicit Adapter(const Runtime& runtime) : isa(runtime.isa) {}

  // Float32 in row order: `down` is [ranks][inputs], and `up` is [outputs of all the parts][ranks].
  void add(const Matrix& matrix, const float* down, const float* up, Index ranks);
  const Correction* find(const Matrix& matrix) const;

 private:
  const Isa& isa;
  Arena arena;
  std::unordered_map<Index, Correction> corrections;  // by their matrix's number
};

// Multiplies the rows that use an adapter by its `down`, which the product then needs.
class Reduction {
 public:
  Reduction(Runtime& runtime, const std::vector<Step::Group>& groups, const Matrix& matrix, Rows input,
            const Norm& norm);

  // Of the rows from `first` up to `last`.
  std::vector<AdaptedRows> within(Index first, Index last) const;

 private:
  std::vector<AdaptedRows> adapted;
};

}  // namespace infer
