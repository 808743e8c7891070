// The memory behind the block pool.
#pragma once

#include <cstring>

#include "runtime.h"
#include "step.h"

namespace infer {

// A block holds every layer and head in one piece, so blocks that were never used are never committed.
class KvCache {
 public:
  KvCache(const Runtime& runtime, Index blocks, Index block_size, Index layers, Index heads, Index head_dim)
      : blocks(blocks),
        block_size(block_size),
        layers(layers),
        heads(heads),
        head_dim(head_dim),
        storage(runtime.cache_storage),
        head_bytes(2 * block_size * head_dim * (storage == Storage::f32 ? 4 : 2)),
        block_bytes(layers * heads * head_bytes),
        data(arena.bytes(blocks * block_bytes + kRowPadding * sizeof(float))) {}  // loads run past the last value

  CacheHead head(Index layer, Index head) const {
    return {data + (layer * heads + head) * head_bytes, block_bytes, block_size, head_dim, storage};
  }

  void require_block(Index block) const { require(0 <= block && block < blocks, "a block is outside the cache"); }

  void require_blocks(const Step& step) const {
    for (const Chunk& chunk : step.chunks) {
      const Index end = chunk.first_position + chunk.tokens.size();
      require(chunk.first_position >= 0 && end <= Index(chunk.blocks.size()) * block_size,
              "a chunk has too few blocks");
      for (int32_t block : chunk.blocks) require_block(block);
    }
  }

  void copy_block(Index from, Index to) {
    require_block(from), require_block(to);
    std::memmove(data + to * block_bytes, data + from * block_bytes, block_bytes);
  }

  // Loses every block's contents.
  void release() { give_back(data, blocks * block_bytes); }

  const Index blocks, block_size, layers, heads, head_dim;
  const Storage storage;
  const Index head_bytes, block_bytes;

 private:
  Arena arena;
  char* const data;
};

}  // namespace infer
