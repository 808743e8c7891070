// What the tiles of every format of weights share.
#pragma once

#include "tile.h"

namespace infer {
namespace {

// A strip's sums wait here, so that the activation runs in one loop that keeps the processor's pipelines full.
using StripSums = Vec[kMostBandRows][4];

// Asks for weights ahead of their use, at the pace that they are used.
struct Prefetcher {
  const char* next;
  Index pace;

  // For the next `Steps` steps, which read `Bytes`.
  template <Index Bytes, Index Steps = 1>
  INLINE void step() {
    UNROLL for (Index at = 0; at < Bytes; at += kCacheLine) __builtin_prefetch(next + at, 0, 2);
    next += Steps * pace;
  }
};

// Another core may hold the lines that the strip ends by reading and writing; they arrive while the tile runs.
template <int Rows>
INLINE void prefetch_outputs(const MatmulTask& task, Index first_row, Index panel) {
  const Index width = kLanes * (task.matrix->gated ? 1 : 2), first = first_row * task.output_stride + panel * width;
  for (Index at = first; at < first + width; at += kLineWords) {
    UNROLL for (Index row = 0; row < Rows; row++) {
      __builtin_prefetch(task.output + at + row * task.output_stride, 1);
      if (task.residual) __builtin_prefetch(task.residual + at + row * task.output_stride);
    }
  }
}

}  // namespace
}  // namespace infer
