// The sampler's Python face.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "sampler.h"

namespace infer {

namespace nb = nanobind;

template <class Field>
void read(nb::handle object, const char* name, Field& field) {
  field = nb::cast<Field>(object.attr(name));
}

// From a framework.sampling.Draw.
inline Draw read_draw(nb::handle object) {
  Draw draw;
  const nb::object rules = object.attr("rules");
  read(object, "row", draw.row);
  read(object, "noise_key", draw.noise_key);
  read(object, "banned", draw.banned);
  read(object, "history", draw.history);
  read(object, "given", draw.given);
  if (const nb::object allowed = object.attr("allowed"); !allowed.is_none()) {
    const auto bits = nb::cast<nb::bytes>(allowed);
    draw.allowed = {static_cast<const uint8_t*>(bits.data()), bits.size()};
  }
  read(rules, "prompt_length", draw.prompt_length);
  read(rules, "temperature", draw.temperature);
  read(rules, "top_k", draw.top_k);
  read(rules, "top_p", draw.top_p);
  read(rules, "min_p", draw.min_p);
  read(rules, "repetition_penalty", draw.repetition_penalty);
  read(rules, "presence_penalty", draw.presence_penalty);
  read(rules, "frequency_penalty", draw.frequency_penalty);
  read(rules, "bias", draw.bias);
  read(rules, "top_logprobs", draw.top_logprobs);
  read(rules, "sampling_mask", draw.wants_mask);
  if (const auto mode = nb::cast<std::optional<std::string>>(rules.attr("logprobs_mode"))) {
    draw.mode = *mode == "raw"        ? LogprobsMode::raw
                : *mode == "tempered" ? LogprobsMode::tempered
                                      : LogprobsMode::processed;
  }
  return draw;
}

using Scores = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// `processed` holds, by their index, the scores of the draws that do not start from their logits.
inline nb::list sample_rows(Runtime& runtime, Rows logits, nb::sequence objects,
                            const std::vector<std::pair<size_t, Scores>>& processed) {
  std::vector<Draw> draws;
  for (nb::handle object : objects) draws.push_back(read_draw(object));
  for (const auto& [index, scores] : processed) draws.at(index).processed = {scores.data(), scores.size()};
  std::vector<std::optional<Sample>> samples;
  {
    const nb::gil_scoped_release unlocked;
    samples = sample(runtime, logits, draws);
  }
  nb::list results;
  for (const auto& each : samples) {  // the fields of a framework.backend.Token, with no hidden state
    if (!each) {
      results.append(nb::none());
      continue;
    }
    const nb::object mask = each->mask.empty() ? nb::object(nb::tuple()) : nb::cast(each->mask);
    results.append(nb::make_tuple(each->token, each->logprob, each->top, nb::tuple(), each->rank, mask));
  }
  return results;
}

}  // namespace infer
