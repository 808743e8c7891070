// Cuts a step's attention into items of work. Spans are summed apart and merged in order, so no cut changes a bit.
#pragma once

#include <vector>

#include "attention.h"

namespace infer {

// Some tokens, on one KV head, over some spans.
struct Item {
  const Chunk* chunk;          // whose blocks are read
  Index first_listed, tokens;  // in `AttentionWork::rows`
  Index first_position, head;
  Index first_span, last_span;
  bool resumes = false;  // from the totals that a shared item left
  Index seen_until = 0;  // the end of the bidirectional image that its tokens are in
};

struct AttentionWork {
  AttentionWork(const Attention& op, const ForwardBatch& batch, Index most_tokens);

  std::vector<Index> rows;
  // Tokens of several sequences over a prefix that they share, which is then read once. These run first.
  std::vector<Item> shared;
  std::vector<Item> own;
};

}  // namespace infer
