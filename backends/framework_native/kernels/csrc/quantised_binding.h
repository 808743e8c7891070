// Hands Python's quantised weights to pack_quantised. Every shape is checked here.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <tuple>

#include "matrix.h"

namespace infer {

using Dense = nanobind::ndarray<nanobind::ro, nanobind::ndim<2>, nanobind::c_contig, nanobind::device::cpu>;
using FactorFields = std::tuple<Dense, Storage, std::optional<Dense>>;
using PartFields = std::tuple<Dense, FactorFields, std::optional<FactorFields>, std::optional<FactorFields>>;

inline Matrix& make_quantised(Runtime& runtime, const Scheme& scheme, const std::vector<PartFields>& fields, bool gated,
                              const std::vector<float>& bias) {
  require(!fields.empty() && scheme.group_size > 0, "a matrix needs weights, and groups of them");
  const Index inputs = std::get<0>(fields[0]).shape(1);
  std::vector<QuantisedPart> parts;
  for (const auto& [codes, scales, minima, zeros] : fields) {
    const Index outputs = codes.shape(0);
    const auto checked = [&](const Dense& array, Index group_size, Index item_size) {
      require(Index(array.shape(0)) == outputs && Index(array.shape(1)) == ceil_div(inputs, group_size) &&
                  Index(array.itemsize()) == item_size,
              "a quantised matrix's codes and factors do not fit each other");
      return array.data();
    };
    const auto factors = [&](const std::optional<FactorFields>& given) {
      if (!given) return PartFactors{};
      const auto& [inner, storage, outer] = *given;
      return PartFactors{checked(inner, scheme.group_size, size_of(storage)), storage,
                         outer ? static_cast<const uint16_t*>(checked(*outer, kSuperblockInputs, 2)) : nullptr};
    };
    parts.push_back(
        {static_cast<const uint8_t*>(checked(codes, 1, 1)), outputs, factors(scales), factors(minima), factors(zeros)});
  }
  const nanobind::gil_scoped_release unlocked;
  return pack_quantised(runtime, scheme, parts, inputs, gated, bias);
}

}  // namespace infer
