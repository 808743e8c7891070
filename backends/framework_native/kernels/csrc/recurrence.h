// Gated DeltaNet and Mamba-2: a causal convolution, then a scan whose state is one matrix for each head.
#pragma once

#include "cache.h"

namespace infer {

// operations.py gives the arithmetic. A layer's state is the convolution's, then each head's.
struct Recurrence {
  Rows output;
  Rows input;  // queries, keys, values, gates, steps, and any betas; the first three are overwritten
  const StateCache* cache;
  Index layer, key_heads, key_dim;
  Vector conv_weights;  // [taps][channels], the oldest tap first
  Vector conv_bias;     // may be empty
  Vector log_decay_rates, step_bias;
  Vector skip;  // Mamba-2's; empty for the delta rule
  Vector norm;  // the delta rule's, of each head; empty for Mamba-2
  float epsilon;

  void check() const;
  // The batch must have passed StateCache::require_blocks.
  void run(Runtime& runtime, const ForwardBatch& batch) const;

 private:
  Index heads() const { return step_bias.size; }
  Index channels() const { return 2 * key_heads * key_dim + output.width; }
  void convolve(Runtime& runtime, const ForwardBatch& batch) const;
  void scan(Runtime& runtime, const ForwardBatch& batch) const;
};

}  // namespace infer
