#include "attention.h"

#include <algorithm>

namespace infer {
namespace {

// Rows of queries that use a span's keys and values while they are in cache.
constexpr Index kItemRows = 48;
// Neighbouring tokens' keys share cache lines, so one thread writes them.
constexpr Index kTokensPerWrite = 16;
// With fewer items than this for each thread, items are split by span too.
constexpr Index kItemsPerThread = 4;

// Some tokens of one chunk, on one KV head.
struct Item {
  const Chunk* chunk;
  Index first_row, first_position, tokens, head;
  Index first_span, last_span;
  Index first_partial = -1;  // where its spans' results wait, if it is split
};

// An item, or one span of a split item.
struct Piece {
  const Item* item;
  Index span;
};

class AttentionStep {
 public:
  AttentionStep(const Attention& op, Runtime& runtime, const Step& step)
      : op(op),
        runtime(runtime),
        step(step),
        cache(*op.cache),
        head_dim(cache.head_dim),
        group(op.query_heads / cache.heads),
        item_tokens(std::max<Index>(1, kItemRows / group)),
        padded_head_dim(round_up(head_dim, kRowPadding)),
        partial_stride(row_stride(head_dim)) {}

  void write_cache() {
    const Index rows = step.rows.size();
    if (rows == 1) {  // too little to share
      for (Index head = 0; head < cache.heads; head++) write_head(0, head);
      return;
    }
    runtime.pool.for_each(ceil_div(rows, kTokensPerWrite) * cache.heads, [&](Index item, int) {
      const Index first = item / cache.heads * kTokensPerWrite;
      for (Index row = first; row < std::min(rows, first + kTokensPerWrite); row++) write_head(row, item % cache.heads);
    });
  }

  void attend() {
    std::vector<Item> items = make_items();
    std::vector<Piece> pieces;
    std::vector<const Item*> split;
    Index partials = 0;
    const bool few = Index(items.size()) < kItemsPerThread * runtime.pool.size() && runtime.pool.size() > 1;
    for (Item& item : items) {
      if (few && item.last_span > item.first_span + 1) {
        item.first_partial = partials;
        partials += (item.last_span - item.first_span) * item.tokens;
        split.push_back(&item);
        for (Index span = item.first_span; span < item.last_span; span++) pieces.push_back({&item, span});
      } else {
        pieces.push_back({&item, -1});
      }
    }
    float* const waiting = runtime.shared_scratch(partials * group * partial_stride);
    const auto waiting_for = [&](const Item& item, Index span) {
      return waiting + (item.first_partial + (span - item.first_span) * item.tokens) * group * partial_stride;
    };

    runtime.reserve_scratch(item_tokens * group * (kScoreStride + 2 * partial_stride + head_dim));
    runtime.pool.for_each(pieces.size(), [&](Index index, int thread) {
      const Item& item = *pieces[index].item;
      const Scratch scratch = scratch_of(thread);
      gather_queries(item, scratch);
      if (const Index span = pieces[index].span; span >= 0) {
        attend_span(item, span, scratch, waiting_for(item, span));
      } else {
        merge(item, scratch, [&](Index next) { return attend_span(item, next, scratch, scratch.partials); });
      }
    });
    runtime.pool.for_each(split.size(), [&](Index index, int thread) {
      merge(*split[index], scratch_of(thread), [&](Index span) { return waiting_for(*split[index], span); });
    });
  }

 private:
  struct Scratch {
    float *scores, *partials, *totals, *queries;
  };

  const Attention& op;
  Runtime& runtime;
  const Step& step;
  const KvCache& cache;
  const Index head_dim, group, item_tokens, padded_head_dim, partial_stride;

  void prepare_head(float* head, const Norm& norm, Index row) const {
    if (norm.weight) runtime.isa.normalise(head, head_dim, norm, head);
    if (op.angles.data) runtime.isa.rotate(head, op.angles.width, op.angles[row]);
  }

  void write_head(Index row, Index head) const {
    float* key = op.qkv[row] + (op.query_heads + head) * head_dim;
    for (Index query = head * group; query < (head + 1) * group; query++) {
      prepare_head(op.qkv[row] + query * head_dim, op.query_norm, row);
    }
    prepare_head(key, op.key_norm, row);
    const Index position = step.rows[row].position;
    runtime.isa.store_key_value(cache.head(op.layer, head), step.rows[row].chunk->blocks[position / cache.block_size],
                                position % cache.block_size, key, key + cache.heads * head_dim);
  }

  std::vector<Item> make_items() const {
    std::vector<Item> items;
    Index first_row = 0;
    for (const Chunk& chunk : step.chunks) {
      const Index length = chunk.tokens.size();
      for (Index head = 0; head < cache.heads; head++) {
        for (Index first = 0; first < length; first += item_tokens) {
          const Index position = chunk.first_position + first, tokens = std::min(item_tokens, length - first);
          const Index oldest = op.window ? std::max<Index>(0, position + 1 - op.window) : 0;
          items.push_back(
              {&chunk, first_row + first, position, tokens, head, oldest / kSpan, ceil_div(position + tokens, kSpan)});
        }
      }
      first_row += length;
    }
    return items;
  }

  Scratch scratch_of(int thread) const {
    const Index rows = item_tokens * group;
    float *scores = runtime.scratch(thread), *partials = scores + rows * kScoreStride;
    return {scores, partials, partials + rows * partial_stride, partials + 2 * rows * partial_stride};
  }

  void gather_queries(const Item& item, const Scratch& scratch) const {
    const Index width = group * head_dim;
    for (Index token = 0; token < item.tokens; token++) {
      std::copy_n(op.qkv[item.first_row + token] + item.head * width, width, scratch.queries + token * width);
    }
  }

  const float* attend_span(const Item& item, Index span, const Scratch& scratch, float* partials) const {
    runtime.isa.attend_span({cache.head(op.layer, item.head), item.chunk->blocks.data(), span, item.first_position,
                             item.tokens, group, op.window, op.scale, op.softcap, scratch.queries, scratch.scores,
                             partials, padded_head_dim, partial_stride});
    return partials;
  }

  // Always in span order, however the spans were shared out.
  template <class PartialsOf>
  void merge(const Item& item, const Scratch& scratch, PartialsOf partials_of) const {
    const Index rows = item.tokens * group, weight = padded_head_dim + 1;
    for (Index row = 0; row < rows; row++) scratch.totals[row * partial_stride + weight] = 0;
    for (Index span = item.first_span; span < item.last_span; span++) {
      const float* partials = partials_of(span);
      for (Index row = 0; row < rows; row++) {
        runtime.isa.merge_span(scratch.totals + row * partial_stride, partials + row * partial_stride, padded_head_dim);
      }
    }
    for (Index row = 0; row < rows; row++) {
      const float* total = scratch.totals + row * partial_stride;
      float* output = op.output[item.first_row + row / group] + (item.head * group + row % group) * head_dim;
      const float normaliser = 1 / total[weight];
      for (Index d = 0; d < head_dim; d++) output[d] = total[d] * normaliser;
    }
  }
};

}  // namespace

void Attention::check() const {
  require(0 <= layer && layer < cache->layers && query_heads > 0 && query_heads % cache->heads == 0 && window >= 0,
          "an attention does not fit its cache");
  require(qkv.width == (query_heads + 2 * cache->heads) * cache->head_dim && qkv.capacity >= output.capacity &&
              output.width == query_heads * cache->head_dim && !output.selected &&
              (!angles.data || (angles.width <= cache->head_dim && angles.capacity >= output.capacity)),
          "an attention does not fit its input and output");
}

void Attention::run(Runtime& runtime, const Step& step) const {
  AttentionStep work(*this, runtime, step);
  work.write_cache();
  work.attend();
}

}  // namespace infer
