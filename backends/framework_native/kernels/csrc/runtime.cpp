#include "runtime.h"

#include <algorithm>
#include <utility>

#include "cpu.h"

namespace infer {
namespace {

const Isa& find_isa(const std::string& name) {
  for (const Isa* isa : supported_isas()) {
    if (name == isa->name) return *isa;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

Precision precision_for(const Isa& isa, bool bfloat16, bool int8) {
  if (int8) return has_quad_dot(isa) ? Precision::int8_quads : Precision::int8_pairs;
  if (!bfloat16) return Precision::f32;
  return has_bf16_dot(isa) ? Precision::bf16_dot : Precision::bf16_rounded;
}

}  // namespace

void copy_normed(const Isa& isa, const float* from, Index width, const Norm& norm, float* to) {
  if (norm.weight) return isa.normalise(from, width, norm, to);
  std::copy_n(from, width, to);
}

Runtime::Runtime(const std::string& isa_name, int threads, bool bfloat16, bool int8)
    : isa(find_isa(isa_name)),
      precision(precision_for(isa, bfloat16, int8)),
      float_precision(precision_for(isa, bfloat16, false)),
      cache_storage(bfloat16 ? Storage::bf16 : Storage::f32),
      pool(std::max(threads, 1)) {}

void Runtime::begin_reading(const Matrix& matrix) {
  successors.resize(matrices.size());
  successors[std::exchange(last_read, matrix.number)] = &matrix;
  if (const Matrix* next = successors[matrix.number]; next) pool.expect({next->data, next->panels * next->panel_bytes});
}

Rows Runtime::rows(Index capacity, Index width, bool selected) {
  require(capacity > 0 && width > 0, "rows need a size");
  return {activations.floats(capacity * row_stride(width)), width, row_stride(width), capacity, selected};
}

const float* Runtime::copy_of(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  float* copy = activations.floats(values.size());
  std::copy(values.begin(), values.end(), copy);
  return copy;
}

void Runtime::reserve_scratch(Index floats) {
  if (floats <= scratch_floats) return;
  // Doubling bounds what the outgrown spaces waste.
  const Index size = round_up(std::max(floats, 2 * scratch_floats), kRowPadding);
  scratch_start = activations.floats(size * pool.size());
  scratch_floats = size;
}

float* Runtime::shared_scratch(Index floats) {
  if (floats > shared_floats) {
    const Index size = std::max(floats, 2 * shared_floats);
    shared_start = activations.floats(size);
    shared_floats = size;
  }
  return shared_start;
}

}  // namespace infer
