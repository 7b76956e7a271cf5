// The inner loop of large linear layers on AVX2, in assembly. It needs all 16 registers, and g++ spills some if it
// unrolls it. A core that shares its decoder with another thread runs the unrolled loop a tenth faster.

#pragma once

#include "product/product.h"

namespace fastexec::products {

// One turn of the loop takes this much of the depth.
constexpr Index kTurnDepth = 16;

// Whether add_quads_in_turns has a tile of this kind.
template <typename S, Index Groups, Index Height>
constexpr bool kHasTurns =
#if defined(__FMA__) && FASTEXEC_VECTOR_BYTES == 32
    std::is_same_v<S, float> && Groups > 1 && Height == 2;
#else
    false;
#endif

// clang-format off
#define FASTEXEC_COLUMN(b, top, middle, bottom) \
  "vbroadcastf128 16*\\i(%[" #b "],%[k]), %%ymm15\n" \
  "vfmadd231ps %%ymm15, %%ymm12, %" #top "\n" \
  "vfmadd231ps %%ymm15, %%ymm13, %" #middle "\n" \
  ".if %c[groups] > 2; vfmadd231ps %%ymm15, %%ymm14, %" #bottom "; .endif\n"

// Sets the sums of a tile. `a` and `b` are the ends of its packed rows and of its columns. A turn prefetches one line.
template <typename V, Index Groups>
FASTEXEC_INLINE void add_quads_in_turns(V (&sums)[Groups][4], const float* (&a)[Groups], const float* (&b)[4],
                                        Index depth, const char*& ahead, Index ahead_step) {
  Index k = -depth * Index{sizeof(float)};
  V third[4];
  asm(".irp sum,%x0,%x1,%x2,%x3,%x4,%x5,%x6,%x7,%x8,%x9,%x10,%x11\n"
      "vxorps \\sum, \\sum, \\sum\n"
      ".endr\n"
      ".p2align 5\n"
      "1: prefetcht1 (%[ahead])\n"
      "lea (%[ahead],%[step],4), %[ahead]\n"
      ".irp i,0,1,2,3\n"
      "vmovups 32*\\i(%[a0],%[k],2), %%ymm12\n"
      "vmovups 32*\\i(%[a1],%[k],2), %%ymm13\n"
      ".if %c[groups] > 2; vmovups 32*\\i(%[a2],%[k],2), %%ymm14; .endif\n"
      FASTEXEC_COLUMN(b0, 0, 4, 8)
      FASTEXEC_COLUMN(b1, 1, 5, 9)
      FASTEXEC_COLUMN(b2, 2, 6, 10)
      FASTEXEC_COLUMN(b3, 3, 7, 11)
      ".endr\n"
      "add $64, %[k]\n"
      "jnz 1b"
      : "=x"(sums[0][0]), "=x"(sums[0][1]), "=x"(sums[0][2]), "=x"(sums[0][3]),
        "=x"(sums[1][0]), "=x"(sums[1][1]), "=x"(sums[1][2]), "=x"(sums[1][3]),
        "=x"(third[0]), "=x"(third[1]), "=x"(third[2]), "=x"(third[3]),
        [k] "+&r"(k), [ahead] "+&r"(ahead)
      : [a0] "r"(a[0]), [a1] "r"(a[1]), [a2] "r"(a[Groups - 1]), [groups] "i"(Groups),
        [b0] "r"(b[0]), [b1] "r"(b[1]), [b2] "r"(b[2]), [b3] "r"(b[3]), [step] "r"(ahead_step)
      : "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
  if constexpr (Groups > 2) {
    FASTEXEC_UNROLL for (Index j = 0; j < 4; ++j) sums[2][j] = third[j];
  }
}
// clang-format on

#undef FASTEXEC_COLUMN

}  // namespace fastexec::products
