// What every linked region needs, after Inductor's cpp_prefix.h.

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

// Each step is compiled once and on its own, which keeps the build linear in the size of the region.
#if defined(__clang__)
#define STEP static __attribute__((noinline))
#else
#define STEP static __attribute__((noipa))
#endif

// std::sqrt may set errno, so a compiler repeats a norm's square root for every vector of the row.
template <typename T>
inline auto square_root(T value) {
#if defined(__SSE__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm_cvtss_f32(_mm_sqrt_ss(_mm_set_ss(value)));
  } else
#endif
    return std::sqrt(value);
}
