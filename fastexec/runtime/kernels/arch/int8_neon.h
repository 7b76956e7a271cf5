// A way to multiply for int8_dots.h, with Arm's dot product instruction. Cores have it from the Cortex-A55 and A75 on.

#pragma once

#include "arch/vector.h"

#ifdef FASTEXEC_NEON
#ifdef __linux__
#include <sys/auxv.h>
#endif

namespace fastexec::int8 {

// `sdot` adds four products in 32 bits. Both sides are signed, so the weights need no offset.
struct SignedQuartets {
  using Activation = int8_t;
  using Sum = uint32_t;
  static constexpr Index kTallestTile = 6;
  static constexpr int kWeightOffset = 0;
  static constexpr bool kSplits = false;

  static bool is_available() {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    constexpr unsigned long kHasDotProduct = 1 << 20;  // HWCAP_ASIMDDP
    return getauxval(AT_HWCAP) & kHasDotProduct;
#else
    return false;
#endif
  }

  static FASTEXEC_INLINE Vec<int8_t> weights(const int8_t* from) { return load(from); }

  static FASTEXEC_INLINE Vec<Sum> add(Vec<Sum> sum, const int8_t* x, Vec<int8_t> w) {
#ifdef __ARM_FEATURE_DOTPROD
    return (Vec<Sum>)vdotq_s32((int32x4_t)sum, (int8x16_t)load(x), (int8x16_t)w);
#else
    // Only the assembler is told of the instruction, so that the rest of the library runs on older cores.
    asm(".arch armv8.2-a+dotprod\n"
        "sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(load(x)), "w"(w));
    return sum;
#endif
  }
};

}  // namespace fastexec::int8
#endif
