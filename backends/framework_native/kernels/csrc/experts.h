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
  bool normalised;          // the weights are a softmax over the chosen experts, and not over all
  Vector choice_bias = {};  // with it, weights are sigmoids of the scores, and it is added to them for the choice alone
  Index groups = 1, chosen_groups = 1;  // experts come from the groups whose best two add up to the most
  float scale = 1;                      // of every weight
  Vector expert_scales = {};

  void check() const;
  void run(Runtime& runtime, Index rows) const;
};

// Each head's columns times a matrix of its own.
struct HeadMatmul {
  Rows output, input;
  std::vector<const Matrix*> matrices;  // the runtime's own

  void check() const;
  void run(Runtime& runtime, Index rows) const;
};

}  // namespace infer
