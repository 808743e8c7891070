#include "recurrence.h"

#include <algorithm>

namespace infer {

// Threads split channels and heads, and never a chunk, so each reads its part of a state before it overwrites it.
constexpr Index kChannelsPerTask = 512;
// Rows are pages apart, and the processor does not fetch across pages by itself.
constexpr Index kRowsAhead = 2;

void Recurrence::check() const {
  require(heads() > 0 && key_heads > 0 && key_dim > 0 && heads() % key_heads == 0 && output.width % heads() == 0 &&
              log_decay_rates.size == heads() &&
              (skip.data ? skip.size == heads() && !norm.data : norm.size == output.width / heads()),
          "a recurrence does not fit its heads");
  require(input.width == channels() + output.width + heads() * (skip.data ? 1 : 2) &&
              input.capacity >= output.capacity && !output.selected && !input.selected,
          "a recurrence does not fit its input and output");
  require(0 <= layer && layer < cache->layers && conv_weights.size > 0 && conv_weights.size % channels() == 0 &&
              cache->size == conv_weights.size - channels() + output.width * key_dim &&
              (!conv_bias.data || conv_bias.size == channels()),
          "a recurrence does not fit its cache and weights");
}

void Recurrence::run(Runtime& runtime, const ForwardBatch& batch) const {
  convolve(runtime, batch);
  scan(runtime, batch);
}

void Recurrence::convolve(Runtime& runtime, const ForwardBatch& batch) const {
  const Index width = channels(), earlier = conv_weights.size / width - 1, slices = ceil_div(width, kChannelsPerTask);
  runtime.reserve_scratch(earlier * kChannelsPerTask);
  // Slice by slice, so that each thread's share has some of every chunk, however long.
  const Index chunks = batch.chunks.size();
  runtime.pool.for_each(slices * chunks, [&](Index item, int thread) {
    const Chunk& chunk = batch.chunks[item % chunks];
    const Index first = item / chunks * kChannelsPerTask, count = std::min(kChannelsPerTask, width - first);
    const Index tokens = chunk.tokens.size();
    const std::vector<int32_t>& table = cache->table(chunk);
    float* const history = runtime.scratch(thread);
    const auto saved = [&](int32_t block, Index tap) { return cache->state(block, layer) + tap * width + first; };

    for (Index tap = 0; tap < earlier; tap++) {
      if (table[0] == kNoBlock) {
        std::fill_n(history + tap * count, count, 0.0f);
      } else {
        std::copy_n(saved(table[0], tap), count, history + tap * count);
      }
    }
    for (Index token = 0; token < tokens; token++) {
      float* const row = input[batch.first_rows[item % chunks] + token] + first;
      if (token + kRowsAhead < tokens) prefetch<true>(row + kRowsAhead * input.stride, count * sizeof(float));
      runtime.isa.convolve_silu({row, conv_weights.data + first, conv_bias.data ? conv_bias.data + first : nullptr,
                                 width, count, earlier, history, row});
      for (Index tap = 0; table[token + 1] != kNoBlock && tap < earlier; tap++) {
        std::copy_n(history + tap * count, count, saved(table[token + 1], tap));
      }
    }
  });
}

void Recurrence::scan(Runtime& runtime, const ForwardBatch& batch) const {
  const Index value_dim = output.width / heads(), head_size = key_dim * value_dim, chunks = batch.chunks.size();
  const Index keys = key_heads * key_dim, steps = channels() + output.width;
  runtime.reserve_scratch(head_size + 2 * kScanTokens * key_dim);
  runtime.pool.for_each(heads() * chunks, [&](Index item, int thread) {
    const Chunk& chunk = batch.chunks[item % chunks];
    const Index head = item / chunks, tokens = chunk.tokens.size(), first_row = batch.first_rows[item % chunks];
    const Index query = head / (heads() / key_heads) * key_dim, value = 2 * keys + head * value_dim;
    const Index gate = channels() + head * value_dim;
    const std::vector<int32_t>& table = cache->table(chunk);
    float* const unsaved = runtime.scratch(thread);  // holds the states that no block is to keep
    if (table[0] == kNoBlock) std::fill_n(unsaved, head_size, 0.0f);

    for (Index first = 0; first < tokens; first += kScanTokens) {
      const Index count = std::min(kScanTokens, tokens - first);
      float* states[kScanTokens + 1];
      for (Index at = 0; at <= count; at++) {
        const int32_t block = table[first + at];
        states[at] =
            block == kNoBlock ? unsaved : cache->state(block, layer) + cache->size - (heads() - head) * head_size;
      }
      for (Index token = first + count; token < std::min(tokens, first + 2 * kScanTokens); token++) {
        const float* const row = input[first_row + token];
        for (Index at : {query, keys + query}) prefetch(row + at, key_dim * sizeof(float));
        for (Index at : {value, gate}) prefetch(row + at, value_dim * sizeof(float));
      }
      const float* const row = input[first_row + first];
      runtime.isa.scan({.queries = row + query,
                        .keys = row + keys + query,
                        .values = row + value,
                        .gates = row + gate,
                        .steps = row + steps + head,
                        .betas = skip.data ? nullptr : row + steps + heads() + head,
                        .stride = input.stride,
                        .tokens = count,
                        .key_dim = key_dim,
                        .value_dim = value_dim,
                        .log_decay_rate = log_decay_rates.data[head],
                        .step_bias = step_bias.data[head],
                        .skip = skip.data ? skip.data[head] : 0,
                        .norm = {norm.data, nullptr, epsilon, false, value_dim},
                        .states = states,
                        .staged = unsaved + head_size,
                        .output = output[first_row + first] + head * value_dim,
                        .output_stride = output.stride});
    }
  });
}

}  // namespace infer
