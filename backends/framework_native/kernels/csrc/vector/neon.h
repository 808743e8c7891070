// NEON's part of the vector vocabulary; vec.h has the rest.
#include <arm_neon.h>

namespace infer {
namespace {

constexpr Index kLanes = 4;
constexpr int kTileRows = 8;
constexpr bool kHasBf16Dot = false;
constexpr bool kHasQuadDot = true;  // compiled in; only asked for on a CPU that has it
constexpr int kQuadOffset = 0;
using Vec = float32x4_t;

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec in_register(Vec value) {
  asm volatile("" : "+w"(value));
  return value;
}
inline Vec load_f16(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
inline Vec load_bf16(const uint16_t* from) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16)); }
inline Vec load_int8(const int8_t* from) { return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8(from))))); }
// By the low four bits of each word.
inline Vec look_up_floats(const float* table, Vec codes) {
  const uint32x4_t bytes = ((uint32x4_t)codes & 15) * 0x04040404 + 0x03020100;
  return (Vec)vqtbl4q_u8(vld1q_u8_x4((const uint8_t*)table), (uint8x16_t)bytes);
}
inline uint32_t lanes_at_least(Vec a, Vec b) { return vaddvq_u32(vcgeq_f32(a, b) & uint32x4_t{1, 2, 4, 8}); }

// Bytes.
inline Vec load_table(const uint8_t* from) { return (Vec)vld1q_u8(from); }
inline Vec look_up(Vec table, Vec codes) { return (Vec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
inline Vec interleave_first(Vec a, Vec b) { return (Vec)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b); }
inline Vec interleave_second(Vec a, Vec b) { return (Vec)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b); }

// Integer dot products within each half word, for levels of under 8 bits.
inline Vec byte_dot(Vec inputs, Vec levels) {
  const int8x16_t x = (int8x16_t)inputs, y = (int8x16_t)levels;
  return (Vec)vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
}

// Integer dot products within each word.
inline Vec pair_dot(Vec a, Vec b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return (Vec)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
inline Vec quad_dot(Vec inputs, Vec weights, Vec sums) {
  return (Vec)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
}

}  // namespace
}  // namespace infer
