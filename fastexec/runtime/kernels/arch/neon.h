// The instructions of 64-bit Arm that the compiler's operators do not reach. Every such processor has NEON, so the
// library "portable" uses it there. vector.h and lanes.h call these under FASTEXEC_NEON.

#pragma once

#if defined(__aarch64__) && FASTEXEC_VECTOR_BYTES == 16
#define FASTEXEC_NEON

#include <arm_neon.h>

#include <cstring>

#define FASTEXEC_NEON_INLINE inline __attribute__((always_inline))

namespace fastexec::neon {

FASTEXEC_NEON_INLINE float32x4_t multiply_add(float32x4_t a, float32x4_t b, float32x4_t c) {
  return vfmaq_f32(c, a, b);
}
FASTEXEC_NEON_INLINE float64x2_t multiply_add(float64x2_t a, float64x2_t b, float64x2_t c) {
  return vfmaq_f64(c, a, b);
}

FASTEXEC_NEON_INLINE float32x4_t square_root(float32x4_t x) { return vsqrtq_f32(x); }
FASTEXEC_NEON_INLINE float64x2_t square_root(float64x2_t x) { return vsqrtq_f64(x); }

// `way` is a Towards of lanes.h: to the nearest, down, up, or to zero.
FASTEXEC_NEON_INLINE float32x4_t rounded(float32x4_t x, int way) {
  return way == 0 ? vrndnq_f32(x) : way == 1 ? vrndmq_f32(x) : way == 2 ? vrndpq_f32(x) : vrndq_f32(x);
}
FASTEXEC_NEON_INLINE float64x2_t rounded(float64x2_t x, int way) {
  return way == 0 ? vrndnq_f64(x) : way == 1 ? vrndmq_f64(x) : way == 2 ? vrndpq_f64(x) : vrndq_f64(x);
}

FASTEXEC_NEON_INLINE bool any_lane(uint32x4_t mask) { return vmaxvq_u32(mask) != 0; }

FASTEXEC_NEON_INLINE float32x4_t from_bfloat16(uint16x4_t bits) { return vreinterpretq_f32_u32(vshll_n_u16(bits, 16)); }
FASTEXEC_NEON_INLINE float32x4_t from_float16(uint16x4_t bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
FASTEXEC_NEON_INLINE uint16x4_t to_float16(float32x4_t value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

// The first 0 to 4 words at any address, and zeros. There is no masked load, and a memcpy of any length is a call.
FASTEXEC_NEON_INLINE uint32x4_t load_words(const void* from, size_t count) {
  const auto bytes = static_cast<const uint8_t*>(from);
  if (count == 4) return vreinterpretq_u32_u8(vld1q_u8(bytes));
  uint32_t odd = 0;
  if (count & 1) std::memcpy(&odd, bytes + 4 * (count - 1), 4);
  const uint32x2_t none = vdup_n_u32(0), last = vset_lane_u32(odd, none, 0);
  return count & 2 ? vcombine_u32(vreinterpret_u32_u8(vld1_u8(bytes)), last) : vcombine_u32(last, none);
}

// Four bytes at any address, as floats.
FASTEXEC_NEON_INLINE float32x4_t floats_of(const int8_t* from) {
  int32_t four;
  std::memcpy(&four, from, 4);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
}

// Each lane of the sum takes two of the eight products.
FASTEXEC_NEON_INLINE int32x4_t add_products(int32x4_t sum, int16x8_t a, int16x8_t b) {
  return vmlal_high_s16(vmlal_s16(sum, vget_low_s16(a), vget_low_s16(b)), a, b);
}

}  // namespace fastexec::neon

#undef FASTEXEC_NEON_INLINE
#endif
