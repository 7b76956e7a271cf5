// Operations on vectors that the compiler's operators lack.

#pragma once

#include <cmath>

#include "arch/math.h"

namespace fastexec {

template <typename V>
constexpr Index kLanesOf = sizeof(V) / sizeof(Lane<V>);

// Calls a function of numbers on each lane.
template <typename F, typename V, typename... More>
FASTEXEC_INLINE V each_lane(F function, V first, More... more) {
  V result{};
  for (Index lane = 0; lane < kLanesOf<V>; ++lane) result[lane] = function(first[lane], more[lane]...);
  return result;
}

// The same, out of line, for arguments that are rare.
template <typename F, typename V, typename... More>
__attribute__((noinline, cold)) V each_lane_slowly(F function, V first, More... more) {
  return each_lane(function, first, more...);
}

template <typename Mask>
FASTEXEC_INLINE bool any_lane(Mask mask) {
#ifdef __AVX512F__
  if constexpr (sizeof(Mask) == 64) return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#endif
#ifdef __AVX2__
  if constexpr (sizeof(Mask) == 32) return _mm256_movemask_epi8((__m256i)mask);
#endif
#ifdef FASTEXEC_NEON
  if constexpr (sizeof(Mask) == 16) return neon::any_lane((uint32x4_t)mask);
#endif
  return fold((Vec<uint64_t>)mask, [](auto low, auto high) { return low | high; });
}

// a * b + c, with one rounding on every processor.
template <Floats V>
FASTEXEC_INLINE V fused_multiply_add(V a, V b, V c) {
#if defined(__AVX512F__) || (defined(__FMA__) && FASTEXEC_VECTOR_BYTES == 32) || defined(FASTEXEC_NEON)
  return multiply_add(a, b, c);
#else
  return each_lane([](auto... terms) { return std::fma(terms...); }, a, b, c);
#endif
}

template <Floats V>
FASTEXEC_INLINE V square_root(V x) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 64>>) return _mm512_maskz_sqrt_ps(0xffff, x);
  if constexpr (std::is_same_v<V, Vec<double, 64>>) return _mm512_maskz_sqrt_pd(0xff, x);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 32>>) return _mm256_sqrt_ps(x);
  if constexpr (std::is_same_v<V, Vec<double, 32>>) return _mm256_sqrt_pd(x);
#endif
#ifdef FASTEXEC_NEON
  return neon::square_root(x);
#endif
  return each_lane([](auto lane) { return std::sqrt(lane); }, x);
}

enum class Towards { kNearest, kDown, kUp, kZero };  // numbered as x86 does

template <Towards Way, Floats V>
FASTEXEC_INLINE V rounded(V x) {
  [[maybe_unused]] constexpr int mode = static_cast<int>(Way) | 8;
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 64>>) return _mm512_maskz_roundscale_ps(0xffff, x, mode);
  if constexpr (std::is_same_v<V, Vec<double, 64>>) return _mm512_maskz_roundscale_pd(0xff, x, mode);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 32>>) return _mm256_round_ps(x, mode);
  if constexpr (std::is_same_v<V, Vec<double, 32>>) return _mm256_round_pd(x, mode);
#endif
#ifdef FASTEXEC_NEON
  return neon::rounded(x, static_cast<int>(Way));
#endif
  const auto one = [](auto lane) {
    if (Way == Towards::kNearest) return std::nearbyint(lane);
    return Way == Towards::kDown ? std::floor(lane) : Way == Towards::kUp ? std::ceil(lane) : std::trunc(lane);
  };
  return each_lane(one, x);
}

// The lanes as another type, as static_cast converts them. GCC takes some of these apart if left to itself.
template <typename To, typename V>
FASTEXEC_INLINE Vec<To, kLanesOf<V> * sizeof(To)> cast_lanes(V x) {
  using From [[maybe_unused]] = Lane<V>;
  using Result = Vec<To, kLanesOf<V> * sizeof(To)>;
#if defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<From, uint8_t> && std::is_integral_v<To> && sizeof(Result) == 32 && sizeof(To) >= 4) {
    __m128i bytes{};
    if constexpr (sizeof(To) == 4) bytes = _mm_cvtsi64_si128((int64_t)x);
    if constexpr (sizeof(To) == 8) bytes = _mm_cvtsi32_si128((int32_t)x);
    return (Result)(sizeof(To) == 4 ? _mm256_cvtepu8_epi32(bytes) : _mm256_cvtepu8_epi64(bytes));
  }
  if constexpr (std::is_same_v<V, Vec<float, 16>> && std::is_same_v<To, double>) return _mm256_cvtps_pd(x);
#elif defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<uint8_t, 16>> && std::is_integral_v<To> && sizeof(To) == 4) {
    return (Result)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)x);
  }
  if constexpr (std::is_same_v<V, Vec<uint8_t, 8>> && std::is_integral_v<To> && sizeof(To) == 8) {
    return (Result)_mm512_maskz_cvtepu8_epi64(0xff, _mm_cvtsi64_si128((int64_t)x));
  }
  if constexpr (std::is_same_v<V, Vec<float, 32>> && std::is_same_v<To, double>) return _mm512_maskz_cvtps_pd(0xff, x);
#endif
  return __builtin_convertvector(x, Result);
}

// The result of a comparison, as torch's bools.
template <typename Mask>
FASTEXEC_INLINE Vec<uint8_t, kLanesOf<Mask>> as_bools(Mask mask) {
  using Result = Vec<uint8_t, kLanesOf<Mask>>;
#if defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32
  if constexpr (sizeof(Mask) == 32 && sizeof(Result) == 8) {
    const __m128i words = _mm_packs_epi32(read<__m128i>(&mask), _mm256_extracti128_si256((__m256i)mask, 1));
    return (Result)_mm_cvtsi128_si64(_mm_abs_epi8(_mm_packs_epi16(words, words)));
  }
  if constexpr (sizeof(Mask) == 32 && sizeof(Result) == 4) {
    return (Result)(_mm256_movemask_pd((__m256d)mask) * 0x00204081 & 0x01010101);
  }
#elif defined(__AVX512F__)
  if constexpr (sizeof(Mask) == 64 && sizeof(Result) == 16) {
    return (Result)_mm_maskz_set1_epi8(_mm512_movepi32_mask((__m512i)mask), 1);
  }
  if constexpr (sizeof(Mask) == 64 && sizeof(Result) == 8) {
    return (Result)_mm_cvtsi128_si64(_mm_maskz_set1_epi8(_mm512_movepi64_mask((__m512i)mask), 1));
  }
#endif
  return __builtin_convertvector(mask, Result) & 1;
}

}  // namespace fastexec
