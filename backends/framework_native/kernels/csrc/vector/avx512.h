// AVX-512's part of the vector vocabulary; vec.h has the rest.
#include <immintrin.h>

namespace infer {
namespace {

constexpr Index kLanes = 16;
constexpr int kTileRows = 12;
constexpr bool kHasBf16Dot = true;  // compiled in; only asked for on a CPU that has it
using Vec = __m512;

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec in_register(Vec value) {
  asm volatile("" : "+v"(value));
  return value;
}
inline Vec load_f16(const uint16_t* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
inline Vec load_bf16(const uint16_t* from) {
  return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16);
}
inline Vec bf16_dot(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }

}  // namespace
}  // namespace infer
