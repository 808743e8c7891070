// A model's calls, recorded once and replayed each step without Python. It knows no architecture.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "attention.h"
#include "experts.h"
#include "forward_batch.h"
#include "recurrence.h"
#include "runtime.h"
#include "short_conv.h"

namespace infer {

class Program {
 public:
  explicit Program(Runtime& runtime) : runtime(runtime) {}

  // Matrices must be the runtime's own, and not copies.

  // Each token's row of `tokens` times `scale`, or its chunk's vector for it, plus its row of any `positions`.
  // With `first_token`, the table is a shard that starts there, and tokens outside it give zeros.
  // With `stand_in`, that token's row takes the place of the vectors.
  void embed(Rows output, const Matrix& tokens, const Matrix* positions, std::optional<Index> first_token = {},
             float scale = 1, std::optional<Index> stand_in = {});
  // The cosines and sines of each token's position times the frequencies, times `scale`.
  // With `axes`, one for each frequency, the position is moved by the batch's offset on that axis.
  void angles(Rows output, const std::vector<float>& frequencies, float scale, const std::vector<Index>& axes = {});
  // Adds that level of its chunk's vector to each row that has one, in place.
  void add_embedded(Rows rows, Index level);
  // activation(norm(input) x matrix + bias) + residual; `residual` may be empty.
  void linear(Rows output, Rows input, const Matrix& matrix, const Norm& norm, Activation activation, Rows residual);
  // norm(input) + residual; `residual` may be empty.
  void normalise(Rows output, Rows input, const Norm& norm, Rows residual);
  void write_kv(const KvWrite& write);
  void write_latent(const LatentWrite& write);
  void attend(const Attention& attention);
  void short_conv(const ShortConv& conv);
  void recur(const Recurrence& recurrence);
  // An RMSNorm of each `size` consecutive columns.
  void group_norm(Rows output, Rows input, Vector weight, Index size, float epsilon);
  // input * sigmoid(gates), which have as many columns or one.
  void gate(Rows output, Rows input, Rows gates);
  void experts(const Experts& experts);
  void linear_per_head(const HeadMatmul& matmul);
  // 1 + beta * log(1 + floor(position / period))
  void position_scales(Rows output, float beta, Index period);
  // input * factor + residual; `residual` may be empty.
  void scale(Rows output, Rows input, Vector factor, Rows residual);
  // input times the columns of `factors` from `first` on, or times its only column.
  void multiply(Rows output, Rows input, Rows factors, Index first);
  // Norms `count` neighbouring runs of columns, in place.
  void norm_columns(Rows rows, const Norm& norm, Index first, Index count);
  void columns(Rows output, Rows input, const std::vector<std::pair<Index, Index>>& ranges);
  // The sum, from left to right, of the pieces of `input` that are as wide as `output`, plus `residual`.
  void fold(Rows output, Rows input, Rows residual);
  // limit * tanh(input / limit)
  void cap(Rows output, Rows input, float limit);
  void select(Rows output, Rows input);
  void unselect(Rows output, Rows input);
  // Has `write` fill `output`, given the step's number of rows.
  void call(Rows output, std::function<void(Index rows)> write);

  void run(const ForwardBatch& batch);

 private:
  void add(Rows output, std::function<void(const ForwardBatch&, Index rows)> operation);
  template <class Operation>
  void add_cached(Rows output, const Operation& operation);

  Runtime& runtime;
  std::set<const CacheGroup*> checked_groups;
  std::vector<std::function<void(const ForwardBatch&)>> operations;
};

}  // namespace infer
