// NEON's part of the vector vocabulary; vec.h has the rest.
#include <arm_neon.h>

namespace infer {
namespace {

constexpr Index kLanes = 4;
constexpr int kTileRows = 8;
constexpr bool kHasBf16Dot = false;
using Vec = float32x4_t;

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec in_register(Vec value) {
  asm volatile("" : "+w"(value));
  return value;
}
inline Vec load_f16(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
inline Vec load_bf16(const uint16_t* from) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16)); }

}  // namespace
}  // namespace infer
