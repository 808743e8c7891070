// AVX2's part of the vector vocabulary; vec.h has the rest.
#include <immintrin.h>

namespace infer {
namespace {

constexpr Index kLanes = 8;
constexpr int kTileRows = 6;  // 12 sums, 2 weights, 1 input and the widening mask fill the 16 registers
constexpr bool kHasBf16Dot = false, kHasQuadDot = false;
constexpr int kQuadOffset = 0;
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
inline Vec load_int8(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
// By the low four bits of each word.
inline Vec look_up_floats(const float* table, Vec codes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)codes),
                          _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)codes),
                          (Vec)_mm256_slli_epi32((__m256i)codes, 28));
}
inline uint32_t lanes_at_least(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }

// Bytes, within each 16 of them.
inline Vec load_table(const uint8_t* from) {
  return (Vec)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from));
}
inline Vec look_up(Vec table, Vec codes) { return (Vec)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }
inline Vec interleave_first(Vec a, Vec b) { return (Vec)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }
inline Vec interleave_second(Vec a, Vec b) { return (Vec)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }

// Integer dot products within each half word, for levels of under 8 bits.
inline Vec byte_dot(Vec inputs, Vec levels) { return (Vec)_mm256_maddubs_epi16((__m256i)levels, (__m256i)inputs); }

// Integer dot products within each word.
inline Vec pair_dot(Vec a, Vec b) { return (Vec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

}  // namespace
}  // namespace infer
