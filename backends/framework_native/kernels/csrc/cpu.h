// What this processor can run, and the floating-point state that the kernels need from it.
#pragma once

#include <cfenv>
#include <vector>

#include "isa.h"

namespace infer {

// Fastest first.
std::vector<const Isa*> supported_isas();
bool has_bf16_dot(const Isa& isa);
bool has_quad_dot(const Isa& isa);  // of four 8-bit integers

// Rounds to nearest and keeps denormals while it lives, whatever another library has set on this thread.
class StandardFloats {
 public:
  StandardFloats();
  ~StandardFloats();
  StandardFloats(const StandardFloats&) = delete;

 private:
  std::fenv_t saved;
};

}  // namespace infer
