#include "attention.h"

#include <algorithm>
#include <memory>

#include "attention_work.h"

namespace infer {
namespace {

// Rows of queries that use a span's keys and values while they are in cache.
constexpr Index kItemRows = 96, kFewestItemRows = 12;
constexpr Index kPairedItemRows = 192;  // which share the pairing of its values
// Neighbouring tokens' keys share cache lines, so one thread writes them.
constexpr Index kTokensPerWrite = 16;
// How far ahead of their use the rows to write, and the cache to read, are fetched.
constexpr Index kRowsAhead = 2, kBytesAhead = 16 << 10;
// With fewer items than this for each thread, items are split by span too.
constexpr Index kItemsPerThread = 4;

// Shorter items where that gives every thread enough. Splitting a long chunk's by span would keep too many results.
Index tokens_per_item(const Runtime& runtime, const KvCache& cache, Index query_rows, Index group) {
  const Index most = cache.paired ? kPairedItemRows : kItemRows;
  const Index shared_out = query_rows / (kItemsPerThread * runtime.pool.size());
  return std::max<Index>(1, (shared_out < kFewestItemRows ? most : std::min(shared_out, most)) / group);
}

// Norms and rotates a step's queries and keys, and writes its keys and values.
class CacheWriter {
 public:
  CacheWriter(const KvWrite& op, Runtime& runtime, const ForwardBatch& batch)
      : op(op),
        runtime(runtime),
        batch(batch),
        cache(*op.cache),
        head_dim(cache.head_dim),
        group(op.query_heads / cache.heads) {}

  void write() const {
    const Index rows = batch.rows.size();
    if (op.qkv.width == op.query_heads * head_dim) {  // another layer wrote the keys and values
      runtime.pool.for_each(rows,
                            [&](Index row, int) { prepare_heads(op.qkv[row], op.query_heads, op.query_norm, row); });
      return;
    }
    if (rows == 1) {  // too little to share
      for (Index head = 0; head < cache.heads; head++) prefetch_head(0, head), write_head(0, head);
      return;
    }
    const Index chunk_tokens = rows / batch.chunks.size();
    const Index tokens = std::min(kTokensPerWrite, std::max(chunk_tokens, ceil_div(rows, runtime.pool.size())));
    runtime.pool.for_each(ceil_div(rows, tokens) * cache.heads, [&](Index item, int) {
      const Index first = item / cache.heads * tokens;
      for (Index row = first; row < std::min(rows, first + kRowsAhead); row++) prefetch_head(row, item % cache.heads);
      for (Index row = first; row < std::min(rows, first + tokens); row++) {
        if (row + kRowsAhead < rows) prefetch_head(row + kRowsAhead, item % cache.heads);
        write_head(row, item % cache.heads);
      }
    });
  }

 private:
  const KvWrite& op;
  Runtime& runtime;
  const ForwardBatch& batch;
  const KvCache& cache;
  const Index head_dim, group;

  void prepare_heads(float* heads, Index count, const Norm& norm, Index row) const {
    for (Index at = 0; norm.weight && at < count * head_dim; at += head_dim) {
      runtime.isa.normalise(heads + at, head_dim, norm, heads + at);
    }
    if (op.angles.data) runtime.isa.rotate(heads, count, head_dim, op.angles.width, op.angles[row]);
  }

  // What write_head will touch. A key is spread over its block, and stores would wait for those lines one by one.
  void prefetch_head(Index row, Index head) const {
    const Index bytes = head_dim * sizeof(float);
    const float* key = op.qkv[row] + (op.query_heads + head) * head_dim;
    prefetch<true>(op.qkv[row] + head * group * head_dim, group * bytes);
    prefetch<true>(key, bytes), prefetch<true>(key + cache.heads * head_dim, bytes);
    const auto [chunk, token, position] = batch.rows[row];
    if (position != chunk->first_position && position % cache.block_size) return;
    const CacheHead entries = cache.head(op.layer, head);
    prefetch<true>(entries.data + cache.table(*chunk)[position / cache.block_size] * entries.unit_bytes,
                   cache.head_bytes);
  }

  void write_head(Index row, Index head) const {
    float* key = op.qkv[row] + (op.query_heads + head) * head_dim;
    prepare_heads(op.qkv[row] + head * group * head_dim, group, op.query_norm, row);
    prepare_heads(key, 1, op.key_norm, row);
    const Index position = batch.rows[row].position;
    runtime.isa.store_key_value(cache.head(op.layer, head),
                                cache.table(*batch.rows[row].chunk)[position / cache.block_size],
                                position % cache.block_size, key, key + cache.heads * head_dim);
  }
};

class CacheReader {
 public:
  CacheReader(const Attention& op, Runtime& runtime, const ForwardBatch& batch)
      : op(op),
        runtime(runtime),
        cache(*op.cache),
        head_dim(op.latent ? op.latent : cache.head_dim),
        query_dim(op.latent ? 2 * cache.head_dim : cache.head_dim),
        group(op.query_heads / cache.heads),
        item_tokens(tokens_per_item(runtime, cache, op.only_selected ? 0 : batch.rows.size() * op.query_heads, group)),
        padded_head_dim(round_up(head_dim, kRowPadding)),
        partial_stride(row_stride(head_dim)),
        work(op, batch, item_tokens),
        carried(work.shared.empty() ? nullptr : new float[batch.rows.size() * op.query_heads * partial_stride]) {}

  void attend() {
    runtime.reserve_scratch(item_tokens * group * 2 * partial_stride + query_floats() + score_floats() +
                            (op.latent ? runtime.isa.tile_rows * row_stride(query_dim) : kSpan / 2 * padded_head_dim));
    run(work.shared, [&](const Item& item, const float* totals) {
      for_each_row(item, [&](Index row, Index token, Index head) {
        std::copy_n(totals + row * partial_stride, partial_stride, carried_for(token, head));
      });
    });
    run(work.own, [&](const Item& item, const float* totals) {
      for_each_row(item, [&](Index row, Index token, Index head) {
        const float* total = totals + row * partial_stride;
        runtime.isa.scale(total, head_dim, 1 / total[padded_head_dim + 1], op.output[token] + head * head_dim);
      });
    });
  }

 private:
  struct Scratch {
    float *partials, *totals, *queries, *scores, *widened;
  };

  // An item, or one span of a split item.
  struct ItemTask {
    const Item* item;
    Index first_read;                     // where the item's blocks start in `reads`
    Index span = -1, first_partial = -1;  // if it is split; the latter is where its result waits
  };

  const Attention& op;
  Runtime& runtime;
  const KvCache& cache;
  const Index head_dim, query_dim, group, item_tokens, padded_head_dim, partial_stride;
  const AttentionWork work;
  const std::unique_ptr<float[]> carried;  // the totals over shared prefixes
  std::vector<const char*> reads;          // heads of blocks, in the order that one thread would read them

  // Calls finish(item, its totals) for each.
  template <class Finish>
  void run(const std::vector<Item>& items, Finish finish) {
    std::vector<ItemTask> tasks, split;
    Index partials = 0;
    const bool few = Index(items.size()) < kItemsPerThread * runtime.pool.size() && runtime.pool.size() > 1;
    reads.clear();
    for (const Item& item : items) {
      const Index first_read = list_reads(item);
      if (few && item.last_span > item.first_span + 1) {
        split.push_back({&item, first_read, item.first_span, partials});
        for (Index span = item.first_span; span < item.last_span; span++, partials += item.tokens * group) {
          tasks.push_back({&item, first_read, span, partials});
        }
      } else {
        tasks.push_back({&item, first_read});
      }
    }
    float* const waiting = runtime.shared_scratch(partials * partial_stride);
    runtime.pool.for_each(tasks.size(), [&](Index index, int thread) {
      const ItemTask& task = tasks[index];
      const Scratch scratch = scratch_of(thread);
      gather_queries(*task.item, scratch);
      if (task.span >= 0) {
        attend_span(task, task.span, scratch, waiting + task.first_partial * partial_stride);
      } else {
        merge(*task.item, scratch, [&](Index span) {
          if (span + 1 == task.item->last_span) prefetch_outputs(*task.item);
          return attend_span(task, span, scratch, scratch.partials);
        });
        finish(*task.item, scratch.totals);
      }
    });
    runtime.pool.for_each(split.size(), [&](Index index, int thread) {
      const ItemTask& first = split[index];
      const Scratch scratch = scratch_of(thread);
      merge(*first.item, scratch, [&](Index span) {
        return waiting + (first.first_partial + (span - first.span) * first.item->tokens * group) * partial_stride;
      });
      finish(*first.item, scratch.totals);
    });
  }

  // How many of the item's blocks end before this span; all of them, for the span after its last.
  Index blocks_before(const Item& item, Index span) const {
    const Index first = item.first_span * kSpan / cache.block_size;
    if (span < item.last_span) return span * kSpan / cache.block_size - first;
    const Index end = std::max(item.first_position + item.tokens, item.seen_until);
    return ceil_div(std::min(end, span * kSpan), cache.block_size) - first;
  }

  Index list_reads(const Item& item) {
    const CacheHead head = cache.head(op.layer, item.head);
    const int32_t* block = cache.table(*item.chunk).data() + item.first_span * kSpan / cache.block_size;
    const Index first = reads.size();
    reads.resize(first + blocks_before(item, item.last_span));
    // They are only prefetched, so any address will do for a block that a window has freed.
    for (size_t read = first; read < reads.size(); read++)
      reads[read] = head.data + std::max(*block++, 0) * head.unit_bytes;
    return first;
  }

  Index query_floats() const { return round_up(item_tokens * group, kLineWords) * round_up(query_dim, kRowPadding); }
  Index score_floats() const { return (op.latent ? item_tokens * group : runtime.isa.tile_rows) * kScoreStride; }

  Scratch scratch_of(int thread) const {
    const Index rows = item_tokens * group;
    float *partials = runtime.scratch(thread), *queries = partials + 2 * rows * partial_stride;
    float* scores = queries + query_floats();
    return {partials, partials + rows * partial_stride, queries, scores, scores + score_floats()};
  }

  float* carried_for(Index token, Index head) const {
    return &carried[(token * op.query_heads + head) * partial_stride];
  }

  // Calls visit(the item's row, the step's token, the query head).
  template <class Visit>
  void for_each_row(const Item& item, Visit visit) const {
    for (Index token = 0, row = 0; token < item.tokens; token++) {
      for (Index head = 0; head < group; head++) {
        visit(row++, work.rows[item.first_listed + token], item.head * group + head);
      }
    }
  }

  void gather_queries(const Item& item, const Scratch& scratch) const {
    const Index rows = item.tokens * group;
    const CacheHead entries = cache.head(op.layer, item.head);
    // A row apart in memory, so the processor would not see them coming.
    for_each_row(item, [&](Index, Index token, Index head) {
      prefetch(op.queries[token] + head * query_dim, query_dim * sizeof(float));
    });
    for_each_row(item, [&](Index row, Index token, Index head) {
      const float* query = op.queries[token] + head * query_dim;
      if (op.latent) {
        for (Index d = 0; d < query_dim; d++) scratch.queries[d * round_up(rows, kLineWords) + row] = query[d];
        return;
      }
      runtime.isa.stage_query(entries, query, rows, scratch.queries + row * kLineWords);
    });
  }

  void prefetch_outputs(const Item& item) const {
    for_each_row(item, [&](Index, Index token, Index head) {
      prefetch<true>(op.output[token] + head * head_dim, head_dim * sizeof(float));
    });
  }

  const float* attend_span(const ItemTask& task, Index span, const Scratch& scratch, float* partials) const {
    const Item& item = *task.item;
    const auto ahead_of = [&](Index from) {
      const Index read = task.first_read + blocks_before(item, from) + ceil_div(kBytesAhead, cache.head_bytes);
      return reads.data() + std::min<Index>(read, reads.size());
    };
    runtime.isa.attend_span({cache.head(op.layer, item.head), cache.table(*item.chunk).data(), span,
                             item.first_position, item.tokens, group, op.window, op.scale, op.softcap, scratch.queries,
                             scratch.scores, partials, padded_head_dim, partial_stride, ahead_of(span),
                             ahead_of(span + 1), op.latent, scratch.widened, item.seen_until});
    return partials;
  }

  // Always in span order, however the spans were shared out.
  template <class PartialsOf>
  void merge(const Item& item, const Scratch& scratch, PartialsOf partials_of) const {
    for_each_row(item, [&](Index row, Index token, Index head) {
      float* total = scratch.totals + row * partial_stride;
      total[padded_head_dim + 1] = 0;
      if (item.resumes) {
        std::copy_n(carried_for(token, head), partial_stride, total);
      } else if (op.sinks.data) {
        std::fill_n(total, padded_head_dim, 0.0f);
        total[padded_head_dim] = op.sinks.data[head], total[padded_head_dim + 1] = 1;
      }
    });
    for (Index span = item.first_span; span < item.last_span; span++) {
      runtime.isa.merge_span(scratch.totals, partials_of(span), item.tokens * group, padded_head_dim, partial_stride);
    }
  }
};

}  // namespace

void KvWrite::check() const {
  require(0 <= layer && layer < cache->layers && query_heads > 0 && query_heads % cache->heads == 0,
          "keys and values do not fit their cache");
  const Index others = qkv.width - query_heads * cache->head_dim;
  require((others == 0 || others == 2 * cache->heads * cache->head_dim) && !qkv.selected &&
              (!angles.data || (angles.width <= cache->head_dim && angles.capacity >= qkv.capacity)),
          "keys and values do not fit their input");
}

void KvWrite::run(Runtime& runtime, const ForwardBatch& batch) const { CacheWriter(*this, runtime, batch).write(); }

void LatentWrite::check() const {
  const Index width = 2 * cache->head_dim, heads = output.width / width;
  require(0 <= layer && layer < cache->layers && cache->heads == 1 && latents.width == width && angles.width < width,
          "a latent does not fit its cache");
  require(output.width == heads * width && rotary.width == heads * angles.width && !output.selected &&
              absorbed.width + rotary.width == output.width &&
              std::min({absorbed.capacity, rotary.capacity, latents.capacity, angles.capacity}) >= output.capacity,
          "a latent's queries do not fit their output");
}

void LatentWrite::run(Runtime& runtime, const ForwardBatch& batch) const {
  const Index width = latents.width, turning = angles.width, latent = width - turning;
  runtime.reserve_scratch(row_stride(width));
  runtime.pool.for_each(batch.rows.size(), [&](Index row, int thread) {
    const auto assemble = [&](const float* still, const float* turned, float* to) {
      std::copy_n(still, latent, to);
      for (Index d = 0; d < turning; d++) to[latent + (interleaved ? d / 2 + d % 2 * turning / 2 : d)] = turned[d];
      runtime.isa.rotate(to + latent, 1, turning, turning, angles[row]);
    };
    for (Index head = 0; head < output.width / width; head++) {
      assemble(absorbed[row] + head * latent, rotary[row] + head * turning, output[row] + head * width);
    }
    assemble(latents[row], latents[row] + latent, runtime.scratch(thread));
    const Index position = batch.rows[row].position;
    runtime.isa.store_latent(cache->head(layer, 0), cache->table(*batch.rows[row].chunk)[position / cache->block_size],
                             position % cache->block_size, runtime.scratch(thread));
  });
}

void Attention::check() const {
  require((!sinks.data || sinks.size == query_heads) &&
              (!latent ||
               (0 < latent && latent < 2 * cache->head_dim && queries.width == query_heads * 2 * cache->head_dim)),
          "sinks or latents do not fit their attention");
  require(0 <= layer && layer < cache->layers && query_heads > 0 && query_heads % cache->heads == 0 && window >= 0 &&
              (!cache->window || window == cache->window),
          "an attention does not fit its cache");
  require(queries.width >= output.width && queries.capacity >= output.capacity &&
              output.width == query_heads * (latent ? latent : cache->head_dim) && !output.selected,
          "an attention does not fit its input and output");
}

void Attention::run(Runtime& runtime, const ForwardBatch& batch) const { CacheReader(*this, runtime, batch).attend(); }

}  // namespace infer
