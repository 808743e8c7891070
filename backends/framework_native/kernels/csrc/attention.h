// One layer's attention: rotate, write the cache, then attend, with the work shared among threads.
#pragma once

#include "kv_cache.h"
#include "runtime.h"
#include "step.h"

namespace infer {

struct Attention {
  Rows output;
  Rows qkv;     // query heads, key heads, value heads; normed and rotated in place
  Rows angles;  // empty: no rotation; narrower than a head: only its first dimensions turn
  const KvCache* cache;
  Index layer, query_heads;
  Index window;  // 0: none
  float scale;
  Norm query_norm, key_norm;
  float softcap = 0;           // 0: none
  bool only_selected = false;  // whether the other rows of the output are never read

  void check() const;
  // The step must have passed KvCache::require_blocks.
  void run(Runtime& runtime, const Step& step) const;
};

}  // namespace infer
