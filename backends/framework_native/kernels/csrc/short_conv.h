// A gated causal convolution over each channel, whose state is the inputs of the last few tokens.
#pragma once

#include "cache.h"

namespace infer {

struct ShortConv {
  Rows output;
  Rows input;  // the input gates, the output gates, then the values
  const StateCache* cache;
  Index layer;
  Vector weights;  // [taps][channels], the oldest tap first
  Vector bias;     // may be empty

  void check() const;
  // The batch must have passed StateCache::require_blocks.
  void run(Runtime& runtime, const ForwardBatch& batch) const;
};

}  // namespace infer
