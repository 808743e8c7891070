// One layer's attention, in two operations: writing its keys and values, and attending to a layer's cache.
#pragma once

#include "cache.h"
#include "forward_batch.h"
#include "runtime.h"

namespace infer {

// The batch that either runs on must have passed KvCache::require_blocks.

struct KvWrite {
  Rows qkv;     // query heads, key heads, value heads, or the queries alone; normed and rotated in place
  Rows angles;  // empty: no rotation; narrower than a head: only its first dimensions turn
  const KvCache* cache;
  Index layer, query_heads;
  Norm query_norm, key_norm;

  void check() const;
  void run(Runtime& runtime, const ForwardBatch& batch) const;
};

// Latent attention has one KV head. A token's key is its latent and then a rotary part, and its value the latent.
struct LatentWrite {
  Rows output;  // each head's query: its part of `absorbed`, then its part of `rotary`, rotated
  Rows absorbed, rotary;
  Rows latents;  // a token's key, before the rotation
  Rows angles;
  const KvCache* cache;
  Index layer;
  bool interleaved;  // neighbouring dimensions turn together

  void check() const;
  void run(Runtime& runtime, const ForwardBatch& batch) const;
};

struct Attention {
  Rows output;
  Rows queries;  // in their first columns
  const KvCache* cache;
  Index layer, query_heads;
  Index window;  // 0: none
  float scale;
  float softcap = 0;           // 0: none
  bool only_selected = false;  // whether the other rows of the output are never read
  Vector sinks = {};           // for each query head, the score of a position that has no value
  Index latent = 0;            // the width of the latent, where LatentWrite filled the cache
  bool bidirectional = false;  // whether the rows of an Embedded see each other

  void check() const;
  void run(Runtime& runtime, const ForwardBatch& batch) const;
};

}  // namespace infer
