// AVX-512's part of the vector vocabulary; vec.h has the rest.
#pragma GCC diagnostic push
#if !defined(__clang__)
// GCC 12 warns of its own header, thousands of times.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace infer {
namespace {

constexpr Index kLanes = 16;
constexpr int kTileRows = 12;
constexpr bool kHasBf16Dot = true;  // compiled in; only asked for on a CPU that has it
constexpr bool kHasQuadDot = true;  // likewise
constexpr int kQuadOffset = 128;    // it takes the weights as unsigned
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
inline Vec load_int8(const int8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)));
}
// By the low four bits of each word, and the low five of each half word.
inline Vec look_up_floats(const float* table, Vec codes) {
  return _mm512_permutexvar_ps((__m512i)codes, _mm512_loadu_ps(table));
}
inline Vec look_up_halves(const uint16_t* table, Vec codes) {
  return (Vec)_mm512_permutexvar_epi16((__m512i)codes, _mm512_loadu_si512(table));
}
inline Vec bf16_dot(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
inline Vec pack_bf16(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }
inline uint32_t lanes_at_least(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

// Bytes, within each 16 of them.
inline Vec load_table(const uint8_t* from) {
  return (Vec)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)from));
}
inline Vec look_up(Vec table, Vec codes) { return (Vec)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes); }
inline Vec interleave_first(Vec a, Vec b) { return (Vec)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b); }
inline Vec interleave_second(Vec a, Vec b) { return (Vec)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b); }

// Integer dot products within each half word, for levels of under 8 bits.
inline Vec byte_dot(Vec inputs, Vec levels) { return (Vec)_mm512_maddubs_epi16((__m512i)levels, (__m512i)inputs); }

// Integer dot products within each word.
inline Vec pair_dot(Vec a, Vec b) { return (Vec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
// In assembly, since a compiler that may use VNNI would also put it where processors without it run.
inline Vec quad_dot(Vec inputs, Vec weights, Vec sums) {
  asm("vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
  return sums;
}

}  // namespace
}  // namespace infer
