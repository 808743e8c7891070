// Matmuls of quantised weights. They are compiled apart from the other kernels, so they have a name to be linked by.
#pragma once

#include "../quantised_layout.h"
#include "strip.h"

#define JOINED(first, second) first##second
#define QUANTISED_OF(isa) JOINED(isa, _quantised)

namespace infer {
inline namespace QUANTISED_OF(ISA_NAME) {

  // Puts a normed row into the band. `room` takes a copy of it.
  void stage_quantised_row(const Band& band, Index row, const float* from, float* room);
  void multiply_quantised(const MatmulTask& task, StripSums& sums);

}  // namespace )
}  // namespace infer
