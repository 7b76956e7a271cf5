// Hints for loops that need every register. Left to itself, g++ computes much ahead of its use, and then spills it.

#pragma once

#include "arch/vector.h"

namespace fastexec {

// sum + a * b, computed here and in the register that the sum has.
FASTEXEC_INLINE Vec<float> plus_product(Vec<float> sum, Vec<float> a, Vec<float> b) {
#if defined(__AVX512F__) || (defined(__FMA__) && FASTEXEC_VECTOR_BYTES == 32)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

// The compiler forgets how the pointer came about, so it cannot keep a separate address for each use.
template <typename T>
FASTEXEC_INLINE void forget_origin(T*& pointer) {
  asm("" : "+r"(pointer));
}

}  // namespace fastexec
