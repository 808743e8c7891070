// What one engine's kernels share: an instruction set, threads and memory. One thread drives it at a time.
#pragma once

#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "arena.h"
#include "quantised_layout.h"
#include "thread_pool.h"

namespace infer {

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

// Activations: one row for each token of a step or, once selected, for each token that wants logits.
struct Rows {
  float* data = nullptr;
  Index width = 0, stride = 0, capacity = 0;
  bool selected = false;

  float* operator[](Index row) const { return data + row * stride; }
};

// A small tensor of weights, in float32.
struct Vector {
  const float* data = nullptr;
  Index size = 0;
};

// The extra cache line keeps rows from competing for the same cache sets. Attention keeps a row's statistics there.
constexpr Index row_stride(Index width) { return round_up(width, kRowPadding) + 16; }

// Which rows a thread has in its scratch space.
struct alignas(128) Staged {
  Index first_row = -1;
};

// A plain copy, where there is no norm.
void copy_normed(const Isa& isa, const float* from, Index width, const Norm& norm, float* to);

class Runtime {
 public:
  // With `bfloat16`, the inputs of matmuls and the KV cache are rounded to bf16. With `int8`, float weights are
  // rounded to 8 bits, and so are the inputs of every matmul whose weights are integers.
  Runtime(const std::string& isa_name, int threads, bool bfloat16, bool int8);

  bool is_int8() const { return precision == Precision::int8_pairs || precision == Precision::int8_quads; }

  Rows rows(Index capacity, Index width, bool selected);
  const float* copy_of(const std::vector<float>& values);  // null if empty

  // Grows every thread's scratch space to at least this. Call it outside ThreadPool::for_each.
  void reserve_scratch(Index floats);
  float* scratch(int thread) const { return scratch_start + thread * scratch_floats; }
  // Room that all threads share, valid until the next call.
  float* shared_scratch(Index floats);

  // While `logs_routes`, each mixture of experts appends its choices: for each of its rows, the experts, best first.
  bool logs_routes = false;
  std::vector<std::vector<std::vector<Index>>> routes;

  const Isa& isa;
  const Precision precision, float_precision;  // the second is what it would be without int8
  const Storage cache_storage;
  ThreadPool pool;
  Arena weights, activations, spills{Arena::Use::sparse};
  std::deque<Matrix> matrices;  // programs refer to these, so they see one that has been stored anew
  std::deque<Quantisation> quantisations;
  std::deque<std::vector<const Matrix*>> pieces;  // of mixed matrices

  // Says that this matrix is read now. Threads that wait will fetch the one that followed it last time.
  void begin_reading(const Matrix& matrix);

 private:
  std::vector<const Matrix*> successors;  // by number
  Index last_read = 0;
  float *scratch_start = nullptr, *shared_start = nullptr;
  Index scratch_floats = 0, shared_floats = 0;
};

}  // namespace infer
