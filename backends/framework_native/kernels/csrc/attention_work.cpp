#include "attention_work.h"

#include <algorithm>
#include <numeric>

namespace infer {
namespace {

// The tokens of a chunk whose attention is wanted.
struct Part {
  const Chunk* chunk;
  Index first_row, first_position, tokens;
  Index shared_spans = 0;
};

std::vector<Part> wanted_parts(const ForwardBatch& batch, bool only_selected) {
  std::vector<bool> is_wanted(batch.rows.size(), !only_selected);
  for (Index row : batch.selected) {
    if (size_t(row) < is_wanted.size()) is_wanted[row] = true;
  }
  std::vector<Part> parts;
  Index end = 0;
  for (const Chunk& chunk : batch.chunks) {
    Index row = end;
    end += chunk.tokens.size();
    while (row < end && !is_wanted[row]) row++;
    if (row < end) parts.push_back({&chunk, row, batch.rows[row].position, end - row});
  }
  return parts;
}

// The whole spans that lie before both parts, in the same blocks.
Index spans_in_common(const Part& a, const Part& b, const KvCache& cache) {
  const auto &ours = cache.table(*a.chunk), &theirs = cache.table(*b.chunk);
  const Index blocks = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end()).first - ours.begin();
  return std::min({blocks * cache.block_size, a.first_position, b.first_position}) / kSpan;
}

// Sets the parts' `shared_spans`, and returns those that share, in groups of at most `most_tokens`.
std::vector<std::vector<Part*>> group_by_prefix(std::vector<Part>& parts, const KvCache& cache, Index most_tokens) {
  std::vector<Part*> sorted;
  for (Part& part : parts) {
    if (part.first_position >= kSpan && 2 * part.tokens <= most_tokens) sorted.push_back(&part);
  }
  std::sort(sorted.begin(), sorted.end(),
            [&](Part* a, Part* b) { return cache.table(*a->chunk) < cache.table(*b->chunk); });
  std::vector<std::vector<Part*>> groups;
  for (auto first = sorted.begin(), last = first; first < sorted.end(); first = last) {
    Index spans = (*first)->first_position / kSpan, tokens = (*first)->tokens;
    for (last = first + 1; last < sorted.end() && tokens + (*last)->tokens <= most_tokens; last++) {
      // One more may join if no fewer readings of a span are then saved.
      const Index common = std::min(spans, spans_in_common(**first, **last, cache)), others = last - first - 1;
      if (common == 0 || common * (others + 1) < spans * others) break;
      spans = common, tokens += (*last)->tokens;
    }
    if (last - first < 2) continue;
    for (Part* part : groups.emplace_back(first, last)) part->shared_spans = spans;
  }
  return groups;
}

// Cuts the item at the next edge of an image, and lets it see all of the one that it is in.
void fit_to_images(Item& item) {
  for (const Embedded& each : item.chunk->embedded) {
    const Index end = each.position + each.rows;
    require(end <= item.chunk->first_position + Index(item.chunk->tokens.size()), "an image reaches past its chunk");
    if (each.position <= item.first_position && item.first_position < end) item.seen_until = end;
    for (Index edge : {each.position, end}) {
      if (edge > item.first_position) item.tokens = std::min(item.tokens, edge - item.first_position);
    }
  }
}

}  // namespace

AttentionWork::AttentionWork(const Attention& op, const ForwardBatch& batch, Index most_tokens)
    : rows(batch.rows.size()) {
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<Part> parts = wanted_parts(batch, op.only_selected);
  // Under a window, each token sees another part of the prefix.
  if (!op.window && parts.size() > 1) {
    for (const auto& group : group_by_prefix(parts, *op.cache, most_tokens)) {
      const Index first = rows.size(), spans = group[0]->shared_spans;
      for (const Part* part : group) {
        for (Index token = 0; token < part->tokens; token++) rows.push_back(part->first_row + token);
      }
      for (Index head = 0; head < op.cache->heads; head++) {
        shared.push_back({group[0]->chunk, first, Index(rows.size()) - first, spans * kSpan, head, 0, spans});
      }
    }
  }
  for (const Part& part : parts) {
    for (Index head = 0; head < op.cache->heads; head++) {
      for (Index first = 0; first < part.tokens; first += own.back().tokens) {
        const Index position = part.first_position + first, tokens = std::min(most_tokens, part.tokens - first);
        const Index first_span = op.window ? std::max<Index>(0, position + 1 - op.window) / kSpan : part.shared_spans;
        Item item = {part.chunk, part.first_row + first, tokens, position, head, first_span, 0, part.shared_spans > 0};
        if (op.bidirectional) fit_to_images(item);
        item.last_span = ceil_div(std::max(position + item.tokens, item.seen_until), kSpan);
        own.push_back(item);
      }
    }
  }
}

}  // namespace infer
