// The memory behind the block pool, and each cache group's view of it.
#pragma once

#include <cstring>

#include "forward_batch.h"
#include "runtime.h"

namespace infer {

constexpr int32_t kNoBlock = -1;

// Block `b` of any group starts at unit `b`. A block is in one piece, so those that were never used are never
// committed.
class CacheMemory {
 public:
  CacheMemory(Index units, Index unit_bytes)
      : unit_bytes(unit_bytes),
        bytes(units * unit_bytes),
        data(arena.bytes(bytes + kRowPadding * sizeof(float))) {}  // loads run past the last value

  char* block(Index number) const { return data + number * unit_bytes; }

  void require_block(Index number, Index block_bytes) const {
    require(0 <= number && number * unit_bytes + block_bytes <= bytes, "a block is outside the cache");
  }

  void copy_block(Index from, Index to, Index block_bytes) {
    require_block(from, block_bytes), require_block(to, block_bytes);
    std::memmove(block(to), block(from), block_bytes);
  }

  // Loses every block's contents.
  void release() { give_back(data, bytes); }

  const Index unit_bytes, bytes;

 private:
  Arena arena;
  char* const data;
};

struct CacheGroup {
  const CacheMemory& memory;
  const Index group, layers;

  const std::vector<int32_t>& table(const Chunk& chunk) const { return chunk.tables[group]; }
};

// A block has `block_size` tokens' keys and values, for each layer and head.
struct KvCache : CacheGroup {
  KvCache(const Runtime& runtime, const CacheMemory& memory, Index group, Index layers, Index block_size, Index heads,
          Index head_dim, Index window)
      : CacheGroup{memory, group, layers},
        block_size(block_size),
        heads(heads),
        head_dim(head_dim),
        window(window),
        storage(runtime.cache_storage),
        paired(runtime.precision == Precision::bf16_dot && head_dim % 2 == 0),
        head_bytes(2 * block_size * head_dim * (storage == Storage::f32 ? 4 : 2)) {}

  CacheHead head(Index layer, Index head) const {
    return {memory.block(0) + (layer * heads + head) * head_bytes,
            memory.unit_bytes,
            block_size,
            head_dim,
            storage,
            paired};
  }

  // Only the blocks that a chunk can see need exist.
  void require_blocks(const ForwardBatch& batch) const {
    for (const Chunk& chunk : batch.chunks) {
      const Index first = window ? std::max<Index>(0, chunk.first_position + 1 - window) / block_size : 0;
      const Index last = ceil_div(chunk.first_position + chunk.tokens.size(), block_size);
      require(chunk.first_position >= 0 && group < Index(chunk.tables.size()) && last <= Index(table(chunk).size()),
              "a chunk has too few blocks");
      for (Index at = first; at < last; at++) memory.require_block(table(chunk)[at], layers * heads * head_bytes);
    }
  }

  const Index block_size, heads, head_dim;
  const Index window;  // 0: none
  const Storage storage;
  const bool paired;
  const Index head_bytes;
};

// A block has one sequence's `size` floats for each layer. Entry `i` of a chunk's table is the block for the state
// after `i` of its tokens: the first is read, the others are written, and any may be kNoBlock.
struct StateCache : CacheGroup {
  StateCache(const CacheMemory& memory, Index group, Index layers, Index size)
      : CacheGroup{memory, group, layers}, size(size) {}

  float* state(Index block, Index layer) const { return reinterpret_cast<float*>(memory.block(block)) + layer * size; }

  void require_blocks(const ForwardBatch& batch) const {
    for (const Chunk& chunk : batch.chunks) {
      require(group < Index(chunk.tables.size()) && table(chunk).size() == chunk.tokens.size() + 1,
              "a chunk's table of state blocks has the wrong length");
      for (int32_t block : table(chunk)) {
        if (block != kNoBlock) memory.require_block(block, layers * size * sizeof(float));
      }
    }
  }

  const Index size;
};

}  // namespace infer
