// Runs a small decoder on every instruction set at hand, with no Python, so that an emulator can run it too.
// Each line: instruction set, case, schedule, a hash of every logit and sample, then some logits.
#include <bit>
#include <cstdio>
#include <numeric>

#include "adapter.h"
#include "cpu.h"
#include "matrix.h"
#include "program.h"
#include "sampler.h"

using namespace infer;

namespace {

constexpr Index kTokens = 150, kVocabulary = 101, kHidden = 75, kMlp = 90, kQueryHeads = 6, kKvHeads = 2, kHeadDim = 22;
constexpr Index kRanks = 19, kExperts = 5, kChosen = 2, kChannels = 275, kTaps = 3;
// A head's values are a strip of vectors, single vectors and a remainder, on every instruction set.
constexpr Index kHeads = 2, kKeyDim = 7, kValueDim = 85, kValues = kHeads * kValueDim, kMixed = 2 * kKeyDim + kValues;

constexpr Index kLatent = 36;

struct Case {
  const char* name;
  Storage storage;
  bool bfloat16;
  bool int8 = false;
};

struct Schedule {
  const char* name;
  int threads;
  Index block_size;
  std::vector<Index> chunk_ends;
};

class RandomWeights {
 public:
  RandomWeights(Runtime& runtime, Storage storage) : runtime(runtime), storage(storage) {}

  std::vector<float> floats(Index count, float centre) {
    std::vector<float> values(count);
    for (float& value : values) value = centre + (int(next() % 2001) - 1000) / 4096.0f;
    return values;
  }

  Vector vector(Index size) { return {runtime.copy_of(floats(size, 0)), size}; }

  Norm norm(Index width, bool centered) {
    const float* weight = runtime.copy_of(floats(width, 1));
    return {weight, centered ? runtime.copy_of(floats(width, 0)) : nullptr, 1e-5f, centered, width};
  }

  const Matrix& matrix(Index outputs, Index inputs, bool gated = false) {
    if (storage == Storage::quantised) {
      const std::vector<float> bias = floats((1 + gated) * outputs, 0);
      if (!gated || made % 2) return quantised(outputs, inputs, gated, bias);
      const Matrix& gate = quantised(outputs, inputs, false, {});
      return join_matrices(runtime, {&gate, &quantised(outputs, inputs, false, {})}, true, bias);
    }
    const std::vector<float> wide = floats(2 * outputs * inputs, 0);
    std::vector<uint16_t> narrow;
    for (float value : wide) {
      narrow.push_back(storage == Storage::bf16 ? std::bit_cast<uint32_t>(value) >> 16 : (next() & 0x87ff) | 0x2800);
    }
    std::vector<MatrixPart> parts;
    for (Index first = 0; first <= gated * outputs * inputs; first += outputs * inputs) {
      parts.push_back(
          {storage == Storage::f32 ? (const void*)&wide[first] : &narrow[first], storage, outputs, inputs, 1});
    }
    return pack_matrix(runtime, parts, inputs, gated, floats(parts.size() * outputs, 0));
  }

  void adapt(Adapter& adapter, const Matrix& matrix) {
    const std::vector<float> down = floats(kRanks * matrix.inputs, 0);
    adapter.add(matrix, down.data(), floats((1 + matrix.gated) * matrix.outputs * kRanks, 0).data(), kRanks);
  }

 private:
  // Every scheme in turn, with every way to store its factors.
  const Matrix& quantised(Index outputs, Index inputs, bool gated, const std::vector<float>& bias) {
    const std::vector<float> evens = {0, 2, 4, 6, 8, 12, 16, 24, 0, -2, -4, -6, -8, -12, -16, -24};
    const Scheme schemes[] = {{Codes::int4, 32, 8},
                              {Codes::int5, 32, 16},
                              {Codes::int6, 16, 32},
                              {Codes::int8, inputs, 128},
                              {Codes::e4m3, 128, 0, {}, 0},
                              {Codes::table, 32, 0, evens, 2},
                              {Codes::table, 64, 0, floats(16, 0), 0}};
    Scheme scheme = schemes[made % 7];
    const int bits = kCodeBits[int(scheme.codes)];
    const Index count = (1 + gated) * outputs * inputs;
    std::vector<uint8_t> codes(count), bytes(count);
    std::vector<uint16_t> scales(count), zeros(count);
    for (Index at = 0; at < count; at++) {
      codes[at] = next() % (1 << bits) & (scheme.codes == Codes::e4m3 ? 0xfe : 0xff), bytes[at] = next() % 5 - 2;
      scales[at] = (12 - bits) << 10 | next() % 1024, zeros[at] = next() % 2 * 0x3c00;
    }
    const PartFactors plain = {scales.data(), Storage::f16}, two_level = {bytes.data(), Storage::int8, scales.data()};
    QuantisedPart part = {codes.data(), outputs, 32 % scheme.group_size == 0 && made % 2 ? two_level : plain};
    if (made % 3 == 0) part.minima = part.scales;
    if (made % 4 == 0 && scheme.zero) part.zeros = {zeros.data(), Storage::f16};
    for (Index at = 0; made % 5 == 0 && at < inputs; at++) scheme.order.push_back(inputs - 1 - at);
    std::vector<QuantisedPart> parts(1 + gated, part);
    parts.back().codes += gated * outputs * inputs, made++;
    return pack_quantised(runtime, scheme, parts, inputs, gated, bias);
  }

  uint32_t next() { return (state = state * 6364136223846793005u + 1442695040888963407u) >> 33; }

  Runtime& runtime;
  Storage storage;
  uint64_t state = 1;
  int made = 0;
};

Rows record_decoder(Runtime& runtime, Program& program, const KvCache& cache, const KvCache& latents,
                    const StateCache& states, const StateCache& matrices, Storage storage, Adapter& adapter) {
  RandomWeights weights(runtime, storage);
  const auto rows = [&](Index width) { return runtime.rows(kTokens, width, false); };
  const auto linear = [&](Rows input, const Matrix& matrix, Norm norm, Activation activation, Rows residual) {
    const Rows output = rows(matrix.outputs);
    if (matrix.number % 3) weights.adapt(adapter, matrix);
    program.linear(output, input, matrix, norm, activation, residual);
    return output;
  };
  Rows hidden = rows(kHidden), angles = rows(kHeadDim);
  const Matrix &embedding = weights.matrix(kVocabulary, kHidden), &positions = weights.matrix(kTokens, kHidden);
  program.embed(hidden, embedding, &positions, {}, 1.3f);
  program.angles(angles, weights.floats(kHeadDim / 2, 0.3f), 1.1f);
  for (Index layer = 0; layer < cache.layers; layer++) {
    const bool other = layer == 1;  // the two layers take different paths
    const Norm norm = weights.norm(kHidden, other), head_norm = other ? Norm{} : weights.norm(kHeadDim, false);
    const Rows qkv = linear(hidden, weights.matrix((kQueryHeads + 2 * kKvHeads) * kHeadDim, kHidden), norm, {}, {});
    const Rows mixed = rows(kQueryHeads * kHeadDim);
    program.write_kv({qkv, angles, &cache, layer, kQueryHeads, head_norm, head_norm});
    program.attend({mixed, qkv, &cache, layer, kQueryHeads, other ? 37 : 0, 0.2f, other * 2.0f});
    hidden = linear(mixed, weights.matrix(kHidden, mixed.width), {}, {}, hidden);
    const Activation activation = other ? Activation::gelu_tanh : Activation::silu;
    const Rows inner = linear(hidden, weights.matrix(kMlp, kHidden, !other), norm, activation, {});
    hidden = linear(inner, weights.matrix(kHidden, kMlp), {}, {}, hidden);
  }

  const Norm norm = weights.norm(kHidden, false);
  // Latent attention, with sinks. One of its two matmuls for each head has LoRA deltas.
  const auto per_head = [&](Rows input, Index outputs, bool adapted) {
    HeadMatmul matmul = {rows(kQueryHeads * outputs), input, {}};
    for (Index head = 0; head < kQueryHeads; head++) {
      matmul.matrices.push_back(&weights.matrix(outputs, input.width / kQueryHeads));
      if (adapted) weights.adapt(adapter, *matmul.matrices.back());
    }
    program.linear_per_head(matmul);
    return matmul.output;
  };
  const Rows keys = linear(hidden, weights.matrix(kLatent + kHeadDim, kHidden), norm, Activation::relu2, {});
  const Rows heads = linear(hidden, weights.matrix(kQueryHeads * kHeadDim, kHidden), norm, Activation::gelu, {});
  const Rows queries = rows(kQueryHeads * keys.width), attended = rows(kQueryHeads * kLatent);
  const Rows scales = rows(1), scaled = rows(queries.width);
  program.norm_columns(keys, weights.norm(kLatent, false), 0, 1);
  program.write_latent({queries, per_head(heads, kLatent, true), heads, keys, angles, &latents, 0, true});
  program.position_scales(scales, 0.1f, 16);
  program.multiply(scaled, queries, scales, 0);
  Attention attention = {attended, scaled, &latents, 0, kQueryHeads, 0, 0.1f};
  attention.sinks = weights.vector(kQueryHeads), attention.latent = kLatent;
  program.attend(attention);
  const Rows values = per_head(attended, 9, false);  // apart, since compilers evaluate arguments in different orders
  hidden = linear(values, weights.matrix(kHidden, kQueryHeads * 9), {}, {}, hidden);

  const Rows convolved = rows(kChannels);
  program.short_conv({convolved, linear(hidden, weights.matrix(3 * kChannels, kHidden), norm, {}, {}), &states, 0,
                      weights.vector(kTaps * kChannels), weights.vector(kChannels)});
  hidden = linear(convolved, weights.matrix(kHidden, kChannels), {}, {}, hidden);

  for (Index layer = 0; layer < matrices.layers; layer++) {
    const bool delta = layer == 0;
    const Rows input = linear(hidden, weights.matrix(kMixed + kValues + (1 + delta) * kHeads, kHidden), norm, {}, {});
    const Rows scanned = rows(kValues), normed = rows(kValues), gated = rows(kValues);
    program.recur({scanned, input, &matrices, layer, 1, kKeyDim, weights.vector(kTaps * kMixed),
                   delta ? Vector{} : weights.vector(kMixed), weights.vector(kHeads), weights.vector(kHeads),
                   delta ? Vector{} : weights.vector(kHeads), delta ? weights.vector(kValueDim) : Vector{}, 1e-5f});
    program.group_norm(normed, scanned, weights.vector(kValues), kValueDim, 1e-5f);
    program.gate(gated, normed, linear(hidden, weights.matrix(delta ? 1 : kValues, kHidden), norm, {}, {}));
    hidden = linear(gated, weights.matrix(kHidden, kValues), {}, {}, hidden);
  }

  const Rows scores = linear(hidden, weights.matrix(kExperts, kHidden), norm, {}, {});
  Experts experts = {rows(kChosen * kHidden), hidden, scores, norm, 0, {}, {}, Activation::silu, kChosen, false};
  for (Index expert = 0; expert < kExperts; expert++) {
    experts.mlp_in.push_back(&weights.matrix(kMlp, kHidden, true));
    experts.mlp_out.push_back(&weights.matrix(kHidden, kMlp));
  }
  const Rows folded = rows(kHidden), last = rows(kHidden), capped = rows(kVocabulary);
  program.experts(experts);
  program.fold(folded, experts.output, {});
  program.normalise(last, folded, norm, hidden);
  program.cap(capped, linear(last, embedding, weights.norm(kHidden, false), {}, {}), 3);
  return capped;
}

void fingerprint(const Isa& isa, const Case& test, const Schedule& schedule) {
  Runtime runtime(isa.name, schedule.threads, test.bfloat16, test.int8);
  std::vector<int32_t> blocks(ceil_div(kTokens, schedule.block_size));
  std::iota(blocks.rbegin(), blocks.rend(), 0);
  // A unit is large enough for a block of either of the first two groups. The third's block takes the last few.
  const int32_t state = blocks.size();
  const CacheMemory memory(state + 4, 2 * kKvHeads * 2 * schedule.block_size * kHeadDim * sizeof(float));
  const KvCache cache(runtime, memory, 0, 2, schedule.block_size, kKvHeads, kHeadDim, 0);
  const StateCache states(memory, 1, 1, (kTaps - 1) * kChannels);
  const StateCache matrices(memory, 2, 2, (kTaps - 1) * kMixed + kValues * kKeyDim);
  const CacheMemory latent_memory(blocks.size(), schedule.block_size * (kLatent + kHeadDim) * sizeof(float));
  const KvCache latents(runtime, latent_memory, 0, 1, schedule.block_size, 1, (kLatent + kHeadDim) / 2, 0);
  Program program(runtime);
  Adapter adapter(runtime);
  const Rows logits = record_decoder(runtime, program, cache, latents, states, matrices, test.storage, adapter);

  uint64_t hash = 0;
  const auto absorb = [&](float value) { hash = (hash ^ std::bit_cast<uint32_t>(value)) * 0x100000001b3u; };
  Index position = 0, last_row = 0;
  for (Index end : schedule.chunk_ends) {
    std::vector<int32_t> state_table(end - position + 1, kNoBlock);
    state_table.front() = position ? state : kNoBlock, state_table.back() = state;
    std::vector<int32_t> matrix_table = state_table;
    for (int32_t& block : matrix_table) block += block != kNoBlock;
    std::vector<Chunk> chunks = {{position, {}, {blocks, state_table, matrix_table}, {}, &adapter}};
    std::vector<Draw> draws;
    for (; position < end; position++) {
      chunks[0].tokens.push_back(position * 37 % kVocabulary);
      Draw& draw = draws.emplace_back();
      draw.row = last_row = draws.size() - 1, draw.noise_key = position, draw.mode = LogprobsMode::processed;
      draw.temperature = 0.8f, draw.top_k = 50, draw.top_p = 0.9, draw.repetition_penalty = 1.3f, draw.history = {1, 2};
    }
    program.run(ForwardBatch(chunks, {}));
    const auto samples = sample(runtime, logits, draws);
    for (Index row = 0; row <= last_row; row++) {
      for (Index token = 0; token < kVocabulary; token++) absorb(logits[row][token]);
      absorb(samples[row].value().token), absorb(samples[row].value().logprob);
    }
  }
  const bool dot = runtime.precision == Precision::bf16_dot;
  std::printf("%s%s %s %s %016llx", isa.name, dot ? "+dot" : "", test.name, schedule.name, (unsigned long long)hash);
  for (Index token = 0; token < kVocabulary; token += 20) std::printf(" %.4f", logits[last_row][token]);
  std::puts("");
}

}  // namespace

int main() {
  const Case cases[] = {{"f32", Storage::f32, false},
                        {"f16", Storage::f16, false},
                        {"bf16", Storage::bf16, false},
                        {"bf16-arithmetic", Storage::bf16, true},
                        {"int8", Storage::f16, true, true},
                        {"quantised", Storage::quantised, false},
                        {"quantised-bf16", Storage::quantised, true},
                        {"quantised-int8", Storage::quantised, false, true}};
  // The second meets every height of tile.
  const Schedule schedules[] = {{"whole", 1, 16, {kTokens}},
                                {"pieces", 3, 7, {2, 5, 9, 14, 20, 27, 35, 44, 54, 65, 77, 148, 149, kTokens}}};
  for (const Isa* isa : supported_isas()) {
    for (const Case& test : cases) {
      for (const Schedule& schedule : schedules) fingerprint(*isa, test, schedule);
    }
  }
}
