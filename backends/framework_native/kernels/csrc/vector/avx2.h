// AVX2's part of the vector vocabulary; vec.h has the rest.
#include <immintrin.h>

namespace infer {
namespace {

constexpr Index kLanes = 8;
constexpr int kTileRows = 6;  // 12 sums, 2 weights, 1 input and the widening mask fill the 16 registers
constexpr bool kHasBf16Dot = false;
using Vec = __m256;

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec in_register(Vec value) {
  asm volatile("" : "+x"(value));
  return value;
}
inline Vec load_f16(const uint16_t* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
inline Vec load_bf16(const uint16_t* from) {
  return (Vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)), 16);
}

}  // namespace
}  // namespace infer
