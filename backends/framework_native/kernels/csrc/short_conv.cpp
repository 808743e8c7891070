#include "short_conv.h"

#include <algorithm>

namespace infer {

// Threads split the channels, and never a chunk, so each reads its part of a state before it overwrites it.
constexpr Index kChannelsPerTask = 256;

void ShortConv::check() const {
  const Index channels = output.width;
  require(input.width == 3 * channels && input.capacity >= output.capacity && !output.selected && !input.selected,
          "a convolution does not fit its input and output");
  require(0 <= layer && layer < cache->layers && cache->size > 0 && cache->size % channels == 0 &&
              weights.size == cache->size + channels && (!bias.data || bias.size == channels),
          "a convolution does not fit its cache and weights");
}

void ShortConv::run(Runtime& runtime, const ForwardBatch& batch) const {
  const Index channels = output.width, earlier = cache->size / channels, slices = ceil_div(channels, kChannelsPerTask);
  runtime.reserve_scratch(earlier * kChannelsPerTask);
  runtime.pool.for_each(batch.chunks.size() * slices, [&](Index item, int thread) {
    const Chunk& chunk = batch.chunks[item / slices];
    const Index first = item % slices * kChannelsPerTask, count = std::min(kChannelsPerTask, channels - first);
    const std::vector<int32_t>& table = cache->table(chunk);
    float* const history = runtime.scratch(thread);
    const auto saved = [&](int32_t block, Index tap) { return cache->state(block, layer) + tap * channels + first; };

    std::fill_n(history, earlier * count, 0.0f);
    for (Index tap = 0; table[0] != kNoBlock && tap < earlier; tap++) {
      std::copy_n(saved(table[0], tap), count, history + tap * count);
    }
    for (size_t token = 0; token < chunk.tokens.size(); token++) {
      const Index row = batch.first_rows[item / slices] + token;
      runtime.isa.convolve({input[row] + first, weights.data + first, bias.data ? bias.data + first : nullptr, channels,
                            count, earlier, history, output[row] + first});
      for (Index tap = 0; table[token + 1] != kNoBlock && tap < earlier; tap++) {
        std::copy_n(history + tap * count, count, saved(table[token + 1], tap));
      }
    }
  });
}

}  // namespace infer
