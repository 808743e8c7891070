// Choosing tokens from logits. framework.sampling is its torch twin, and defines what each rule means.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "runtime.h"

namespace infer {

enum class LogprobsMode { none, raw, tempered, processed };

using Candidate = std::pair<int32_t, float>;  // a token and its bias, score or logprob

struct Draw {
  Index row = 0;
  uint64_t noise_key = 0;
  float temperature = 1, min_p = 0;
  double top_p = 1;
  Index top_k = 0;
  float repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  std::vector<Candidate> bias;
  std::vector<int32_t> banned;
  std::vector<int32_t> history;  // prompt, then output; may be left empty when no penalty is set
  Index prompt_length = 0;
  LogprobsMode mode = LogprobsMode::none;
  Index top_logprobs = 0;
  bool wants_mask = false;           // whether the sample has the tokens that it was drawn from
  int32_t given = -1;                // a token to report instead of choosing one
  std::span<const uint8_t> allowed;  // a bit for each token; empty allows all
  std::span<const float> processed;  // scores to start from, instead of the logits
};

struct Sample {
  int32_t token = 0;
  float logprob = 0;
  std::vector<Candidate> top;
  std::optional<Index> rank;  // of a given token, where logprobs are raw
  std::vector<int32_t> mask;
};

// A draw yields nothing where its logits hold NaN or leave no token to choose.
std::vector<std::optional<Sample>> sample(Runtime& runtime, Rows logits, const std::vector<Draw>& draws);

}  // namespace infer
