#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <functional>

#include "cpu.h"
#include "exact_math.h"

namespace infer {
namespace {

constexpr float kNever = -INFINITY;
constexpr float kLowestLogprob = -9999;  // stands for minus infinity, which JSON cannot hold

// The token's entry in the SplitMix64 stream that starts at `key`, as a number strictly between 0 and 1.
double uniform(uint64_t key, Index token) {
  uint64_t bits = key + uint64_t(token + 1) * 0x9e3779b97f4a7c15u;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
  return (double(int64_t((bits ^ bits >> 31) >> 12)) + 0.5) * 0x1p-52;
}

// The highest finite scores, best first; the lower id wins a tie.
std::vector<Candidate> best(const float* scores, Index size, Index count) {
  const auto better = [](Candidate a, Candidate b) { return a.second != b.second ? a.second > b.second : a < b; };
  std::vector<Candidate> heap;
  float bar = kNever;
  for (Index token = 0; token < size && count > 0; token++) {
    if (!(scores[token] > bar)) continue;
    if (Index(heap.size()) == count) std::pop_heap(heap.begin(), heap.end(), better), heap.pop_back();
    heap.emplace_back(token, scores[token]), std::push_heap(heap.begin(), heap.end(), better);
    if (Index(heap.size()) == count) bar = heap.front().second;
  }
  std::sort_heap(heap.begin(), heap.end(), better);
  return heap;
}

class RowSampler {
 public:
  RowSampler(const Isa& isa, const Draw& draw, const float* logits, Index size, float* scratch)
      : isa(isa),
        draw(draw),
        logits(logits),
        size(size),
        scores(scratch),
        weights(scratch + row_stride(size)),
        spare(scratch + 2 * row_stride(size)),
        places(reinterpret_cast<int32_t*>(scratch + 3 * row_stride(size))) {}

  static Index scratch_floats(Index size) { return 4 * row_stride(size); }

  std::optional<Sample> run() {
    const float highest = isa.maximum(logits, size);
    if (!std::isfinite(highest)) return std::nullopt;
    Sample sample;
    sample.token = draw.given;
    if (draw.given < 0 || draw.mode == LogprobsMode::processed) {
      const int32_t chosen = is_plain_greedy() ? tokens_at_least(logits, highest)[0] : apply_rules();
      if (chosen < 0) return std::nullopt;
      if (draw.given < 0) sample.token = chosen;
      if (draw.given < 0 && draw.wants_mask) sample.mask.assign(runners.begin(), runners.end());
    }
    if (draw.mode != LogprobsMode::none) report(sample);
    return sample;
  }

 private:
  const Isa& isa;
  const Draw& draw;
  const float* const logits;
  const Index size;
  float *const scores, *const weights, *const spare;
  int32_t* const places;
  std::span<const int32_t> runners;  // the tokens that `choose` drew from, until `places` is used again

  std::span<const int32_t> tokens_at_least(const float* values, float bar) {
    return {places, size_t(isa.find_at_least(values, size, bar, places))};
  }

  // Then the logits need not be copied.
  bool is_plain_greedy() const {
    return draw.temperature == 0 && draw.mode != LogprobsMode::processed && draw.processed.empty() &&
           draw.allowed.empty() && draw.bias.empty() && draw.banned.empty() && draw.history.empty();
  }

  // The token that the rules choose, or -1 if they leave none.
  int32_t apply_rules() {
    std::copy_n(draw.processed.empty() ? logits : draw.processed.data(), size, scores);
    if (!draw.allowed.empty()) constrain();
    for (const auto& [token, bias] : draw.bias) scores[token] += bias;
    for (int32_t token : draw.banned) scores[token] = kNever;
    penalise();
    const float highest = isa.maximum(scores, size);
    if (!std::isfinite(highest)) return -1;
    return draw.temperature == 0 ? tokens_at_least(scores, highest)[0] : choose(highest);
  }

  void constrain() {
    for (Index first = 0; first < size; first += 8) {
      const uint8_t bits = draw.allowed[first / 8];
      if (bits == 0xff) continue;
      for (Index token = first; token < std::min(first + 8, size); token++) {
        scores[token] = bits >> (token - first) & 1 ? scores[token] : kNever;
      }
    }
  }

  void penalise() {
    const auto& history = draw.history;
    // Calls visit(token, count) once for each distinct token from `first` on.
    const auto count_from = [&](Index first, auto visit) {
      for (Index at = first; at < Index(history.size()); at++) spare[history[at]] = 0;
      for (Index at = first; at < Index(history.size()); at++) spare[history[at]]++;
      for (Index at = first; at < Index(history.size()); at++) {
        if (const float count = std::exchange(spare[history[at]], 0)) visit(scores[history[at]], count);
      }
    };
    if (const float penalty = draw.repetition_penalty; penalty != 1) {
      count_from(0, [&](float& score, float) { score = score > 0 ? score / penalty : score * penalty; });
    }
    count_from(draw.prompt_length,
               [&](float& score, float count) { score -= count * draw.frequency_penalty + draw.presence_penalty; });
  }

  int32_t choose(float highest) {
    if (draw.top_k > 0 && draw.top_k < size) {
      const float lowest = best(scores, size, draw.top_k).back().second;
      for (Index token = 0; token < size; token++) scores[token] = scores[token] < lowest ? kNever : scores[token];
    }
    const double total = isa.exponentiate(scores, size, highest, draw.temperature, weights);
    const float lightest = std::max(draw.top_p < 1 ? nucleus_edge(total) : 0, draw.min_p);  // the heaviest weighs 1
    if (draw.mode == LogprobsMode::processed) {
      for (Index token = 0; token < size; token++) scores[token] = weights[token] < lightest ? kNever : scores[token];
    }

    // An exponential race: the largest weight / -log(1 - u) wins. As u <= -log(1 - u), few tokens need the log.
    int32_t winner = 0;
    double record = 0;
    // A weight of 0 cannot win.
    runners = tokens_at_least(weights, std::max(lightest, FLT_MIN));
    for (int32_t token : runners) {
      const double u = uniform(draw.noise_key, token);
      if (weights[token] <= record * u) continue;
      if (const double speed = weights[token] / -exact_log(1 - u); speed > record) record = speed, winner = token;
    }
    return winner;
  }

  // The lightest weight among the fewest heaviest tokens that hold top_p of the total. Found without sorting.
  float nucleus_edge(double total) {
    // Tokens lighter than this cannot add up to what the nucleus leaves out.
    const float negligible = float((1 - draw.top_p) * total / size * 0.5);
    const auto candidates = tokens_at_least(weights, negligible);
    // Integer masses: the order in which they are added cannot change their sum.
    const auto mass = [](double weight) { return int64_t(weight * 0x1p40); };
    int64_t missing = mass(draw.top_p * total);

    // First the range of sizes that holds the edge, from the heaviest down. Weights are at most 1.
    constexpr int kDroppedBits = 20, kRanges = (std::bit_cast<uint32_t>(1.0f) >> kDroppedBits) + 1;
    const auto range_of = [](float weight) {
      return std::min<int>(std::bit_cast<uint32_t>(weight) >> kDroppedBits, kRanges - 1);
    };
    int64_t masses[kRanges] = {};
    int range = kRanges - 1, lowest = range;
    for (int32_t token : candidates) {
      masses[range_of(weights[token])] += mass(weights[token]);
      lowest = std::min(lowest, range_of(weights[token]));
    }
    while (range > lowest && masses[range] < missing) missing -= masses[range--];
    float *first = spare, *last = spare;
    for (int32_t token : candidates) *last = weights[token], last += range_of(weights[token]) == range;

    while (last - first > 1) {
      float* middle = first + (last - first) / 2;
      std::nth_element(first, middle, last, std::greater<>());
      int64_t heavier = 0;
      for (float* weight = first; weight < middle; weight++) heavier += mass(*weight);
      if (heavier >= missing) {
        last = middle;
      } else {
        first = middle, missing -= heavier;
      }
    }
    return *first;
  }

  void report(Sample& sample) {
    const float* source = draw.mode == LogprobsMode::processed ? scores : logits;
    const float divisor = draw.mode == LogprobsMode::raw || draw.temperature == 0 ? 1 : draw.temperature;
    const float highest = isa.maximum(source, size);
    const double log_total = exact_log(isa.exponentiate(source, size, highest, divisor, weights));
    const auto logprob = [&](float score) {
      const float value = float((score - highest) / divisor - log_total);
      return std::isfinite(value) ? value : kLowestLogprob;
    };
    sample.logprob = logprob(source[sample.token]);
    sample.top = best(source, size, draw.top_logprobs);
    for (Candidate& candidate : sample.top) candidate.second = logprob(candidate.second);
    if (draw.given >= 0 && draw.mode == LogprobsMode::raw) sample.rank = rank_of(draw.given);
  }

  // 1 for the likeliest token; the lower id wins a tie.
  Index rank_of(int32_t token) {
    const float own = logits[token];
    Index rank = 1;
    for (int32_t other : tokens_at_least(logits, own)) rank += logits[other] > own || other < token;
    return rank;
  }
};

}  // namespace

std::vector<std::optional<Sample>> sample(Runtime& runtime, Rows logits, const std::vector<Draw>& draws) {
  const auto require_token = [&](int32_t token) {
    require(0 <= token && token < logits.width, "a token has no logit");
  };
  for (const Draw& draw : draws) {
    require(0 <= draw.row && draw.row < logits.capacity && draw.prompt_length >= 0, "a draw is outside the logits");
    for (const Candidate& entry : draw.bias) require_token(entry.first);
    for (int32_t token : draw.banned) require_token(token);
    for (int32_t token : draw.history) require_token(token);
    if (draw.given >= 0) require_token(draw.given);
    require(draw.allowed.empty() || Index(draw.allowed.size()) * 8 >= logits.width, "a mask is too short");
    require(draw.processed.empty() || Index(draw.processed.size()) == logits.width, "scores must fit the logits");
  }
  const StandardFloats floats;
  std::vector<std::optional<Sample>> samples(draws.size());
  runtime.reserve_scratch(RowSampler::scratch_floats(logits.width));
  runtime.pool.for_each(draws.size(), [&](Index index, int thread) {
    const Draw& draw = draws[index];
    samples[index] = RowSampler(runtime.isa, draw, logits[draw.row], logits.width, runtime.scratch(thread)).run();
  });
  return samples;
}

}  // namespace infer
