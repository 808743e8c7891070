// A mixture of experts: each row goes through the few MLPs that score highest for it.
#pragma once

#include "runtime.h"

namespace infer {

struct Experts {
  Rows output;  // each chosen expert's weighted result, best first, side by side; zeros for one that is not held here
  Rows input, scores;
  Norm norm;
  Index first;                                 // the number of the first expert that is held here
  std::vector<const Matrix*> mlp_in, mlp_out;  // the runtime's own
  Activation activation;
  Index chosen;
  bool normalised;  // the weights are a softmax over the chosen experts, and not over all

  void check() const;
  void run(Runtime& runtime, Index rows) const;
};

}  // namespace infer
