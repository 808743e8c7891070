#include "adapter.h"

#include <algorithm>
#include <utility>

namespace infer {

void Adapter::add(const Matrix& matrix, const float* down, const float* up, Index ranks) {
  const Index inputs = matrix.inputs, lanes = isa.lanes, blocks = ceil_div(ranks, kRankBlock);
  float* packed = arena.floats(blocks * inputs * kRankBlock);
  for (Index rank = 0; rank < ranks; rank++) {
    float* to = packed + rank / kRankBlock * inputs * kRankBlock + rank % kRankBlock;
    for (Index input = 0; input < inputs; input++) to[input * kRankBlock] = down[rank * inputs + input];
  }

  // The parts of a matrix have ranks of their own, so most of `up` is zeros.
  std::vector<Index> firsts(matrix.panels, ranks), lasts(matrix.panels, 0);
  const auto for_each_weight = [&](auto visit) {
    for (Index output = 0; output < matrix.outputs * (1 + matrix.gated); output++) {
      const Index column = column_of(isa, matrix, output), vector = column / lanes;
      const Index half = vector / 4 * 2 + vector % 2, place = vector / 2 % 2 * lanes + column % lanes;
      for (Index rank = 0; rank < ranks; rank++) {
        if (const float weight = up[output * ranks + rank]; weight != 0) visit(half, place, rank, weight);
      }
    }
  };
  for_each_weight([&](Index half, Index, Index rank, float) {
    firsts[half] = std::min(firsts[half], rank), lasts[half] = std::max(lasts[half], rank + 1);
  });
  Index size = 0;
  std::vector<Index> offsets;
  for (Index half = 0; half < matrix.panels; half++) {
    firsts[half] = std::min(firsts[half], lasts[half]);
    offsets.push_back(std::exchange(size, size + (lasts[half] - firsts[half]) * 2 * lanes));
  }
  float* weights = arena.floats(size);
  for_each_weight([&](Index half, Index place, Index rank, float weight) {
    weights[offsets[half] + (rank - firsts[half]) * 2 * lanes + place] = weight;
  });

  LoraDelta& delta = deltas[matrix.number] = {packed, blocks, {}};
  for (Index half = 0; half < matrix.panels; half++) {
    delta.up.push_back({weights + offsets[half], firsts[half], lasts[half] - firsts[half]});
  }
}

const Adapter::LoraDelta* Adapter::find(const Matrix& matrix) const {
  const auto found = deltas.find(matrix.number);
  return found == deltas.end() ? nullptr : &found->second;
}

LoraShrink::LoraShrink(Runtime& runtime, const std::vector<ForwardBatch::Group>& groups, const Matrix& matrix,
                       Rows input, const Norm& norm) {
  // One tile of one adapter's rows, by one block of its ranks.
  struct Item {
    const int32_t* rows;
    Index count;
    const float* down;
    Index offset, stride;
  };
  const Isa& isa = runtime.isa;
  std::vector<Item> items;
  std::vector<Index> offsets;
  Index size = 0;
  for (const ForwardBatch::Group& group : groups) {
    const Adapter::LoraDelta* delta = group.adapter->find(matrix);
    if (!delta) continue;
    const Index count = group.rows.size(), stride = delta->rank_blocks * kRankBlock;
    for (Index first = 0; first < count; first += isa.tile_rows) {
      for (Index rank = 0; rank < stride; rank += kRankBlock) {
        items.push_back({&group.rows[first], std::min(isa.tile_rows, count - first), delta->down + rank * matrix.inputs,
                         size + first * stride + rank, stride});
      }
    }
    adapted.push_back({delta->up.data(), group.rows.data(), count, nullptr, stride});
    offsets.push_back(std::exchange(size, size + count * stride));
  }
  float* const shrunk = runtime.shared_scratch(size);
  for (size_t index = 0; index < adapted.size(); index++) adapted[index].shrunk = shrunk + offsets[index];

  runtime.reserve_scratch(isa.tile_rows * input.stride);
  std::vector<Staged> staged(runtime.pool.size());
  runtime.pool.for_each(items.size(), [&](Index index, int thread) {
    const Item& item = items[index];
    float* const gathered = runtime.scratch(thread);
    if (std::exchange(staged[thread].first_row, item.rows[0]) != item.rows[0]) {
      for (Index row = 0; row < item.count; row++) {
        copy_normed(isa, input[item.rows[row]], input.width, norm, gathered + row * input.stride);
      }
    }
    isa.shrink(gathered, item.count, input.stride, input.width, item.down, shrunk + item.offset, item.stride);
  });
}

std::vector<AdaptedRows> LoraShrink::within(Index first, Index last) const {
  std::vector<AdaptedRows> found;
  for (const AdaptedRows& all : adapted) {
    const int32_t *begin = std::lower_bound(all.rows, all.rows + all.count, first),
                  *end = std::lower_bound(begin, all.rows + all.count, last);
    if (begin == end) continue;
    found.push_back(
        {all.up, begin, end - begin, all.shrunk + (begin - all.rows) * all.shrunk_stride, all.shrunk_stride});
  }
  return found;
}

}  // namespace infer
