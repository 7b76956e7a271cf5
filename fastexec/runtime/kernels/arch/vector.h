// Vectors of the width that the library is built for, as the compiler's own vector types.

#pragma once

#include <cstring>
#include <utility>

#include "arch/neon.h"
#include "kernel.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define FASTEXEC_INLINE inline __attribute__((always_inline))
#define FASTEXEC_UNROLL _Pragma("GCC unroll 32")

namespace fastexec {

constexpr Index kCacheLine = 64;  // in bytes
constexpr Index kVectorBytes = FASTEXEC_VECTOR_BYTES;
#ifdef FASTEXEC_NEON
constexpr Index kRegisters = 32;
#else
constexpr Index kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

template <typename T, Index Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};

template <typename T, Index Bytes = kVectorBytes>
using Vec = typename VectorOf<T, Bytes>::type;

template <typename T>
constexpr Index kLanes = kVectorBytes / sizeof(T);

constexpr Index ceil_div(Index count, Index step) { return (count + step - 1) / step; }
constexpr Index round_up(Index count, Index step) { return ceil_div(count, step) * step; }

template <typename T>
FASTEXEC_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // unlike adding zero, this keeps -0.0
}

// Weights that are mapped from a checkpoint lie at any address, so even one element is read and written through these.
template <typename T>
FASTEXEC_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
FASTEXEC_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <typename T>
FASTEXEC_INLINE Vec<T> load(const T* from) {
  return read<Vec<T>>(from);
}

template <typename T>
FASTEXEC_INLINE void store(T* to, Vec<T> value) {
  write(to, value);
}

// The first `count` lanes, from 0 to all, and zeros. It touches no memory beyond them.
template <typename T>
FASTEXEC_INLINE Vec<T> load(const T* from, Index count) {
#if defined(__AVX512BW__)
  const Index bytes = count * sizeof(T);
  return (Vec<T>)_mm512_maskz_loadu_epi8(bytes == 64 ? ~0ull : (1ull << bytes) - 1, from);
#else
#if defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32
  if constexpr (sizeof(T) >= 4) {
    const Vec<int32_t> mask = Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count * sizeof(T) / 4);
    return (Vec<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), (__m256i)mask);
  }
#elif defined(FASTEXEC_NEON)
  if constexpr (sizeof(T) >= 4) return (Vec<T>)neon::load_words(from, count * sizeof(T) / 4);
#endif
  Vec<T> value{};
  std::memcpy(&value, from, count * sizeof(T));
  return value;
#endif
}

template <typename T>
FASTEXEC_INLINE void store(T* to, Vec<T> value, Index count) {
  const Index bytes = count * sizeof(T);
#if defined(__AVX512BW__)
  _mm512_mask_storeu_epi8(to, bytes == 64 ? ~0ull : (1ull << bytes) - 1, (__m512i)value);
#else
  // In halving pieces: AVX2's masked store takes tens of cycles on AMD's processors.
  const char* from = reinterpret_cast<const char*>(&value);
  Index done = 0;
  FASTEXEC_UNROLL for (Index piece = kVectorBytes; piece >= Index{sizeof(T)}; piece /= 2) {
    if (bytes & piece) {
      std::memcpy(reinterpret_cast<char*>(to) + done, from + done, piece);
      done += piece;
    }
  }
#endif
}

// a * b + c, with one rounding where the processor has that. The library is built without contraction.
template <typename V>
FASTEXEC_INLINE V multiply_add(V a, V b, V c) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 64>>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double, 64>>) return _mm512_fmadd_pd(a, b, c);
#endif
#ifdef __FMA__
  if constexpr (std::is_same_v<V, Vec<float, 32>>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double, 32>>) return _mm256_fmadd_pd(a, b, c);
#endif
#ifdef FASTEXEC_NEON
  if constexpr (std::is_same_v<V, Vec<float>> || std::is_same_v<V, Vec<double>>) return neon::multiply_add(a, b, c);
#endif
  return a * b + c;
}

// Some adjacent lanes. Reading them through the vector's address would make g++ keep a loop's running sum in memory.
template <size_t First, typename V, size_t... Lane>
FASTEXEC_INLINE auto lanes_from(V value, std::index_sequence<Lane...>) {
  using T = std::decay_t<decltype(value[0])>;
#if __has_builtin(__builtin_shufflevector)
  if constexpr (sizeof...(Lane) > 1)
    return __builtin_shufflevector(value, value, (First + Lane)...);
  else
#endif
    return Vec<T, sizeof...(Lane) * sizeof(T)>{value[First + Lane]...};
}

// Combines the lanes pairwise. `combine` takes vectors of any width.
template <typename V, typename Combine>
FASTEXEC_INLINE auto fold(V value, Combine combine) {
  using T = std::decay_t<decltype(value[0])>;
  if constexpr (sizeof(V) == sizeof(T)) {
    return T{value[0]};
  } else {
    constexpr size_t half = sizeof(V) / sizeof(T) / 2;
    constexpr auto lanes = std::make_index_sequence<half>{};
    return fold(Vec<T, sizeof(V) / 2>{combine(lanes_from<0>(value, lanes), lanes_from<half>(value, lanes))}, combine);
  }
}

template <typename V>
FASTEXEC_INLINE auto sum_of_lanes(V value) {
  return fold(value, [](auto low, auto high) { return low + high; });
}

// The two 16-bit formats are only stored. Arithmetic on them is done in float.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <typename T>
constexpr bool is_half = std::is_same_v<T, BFloat16> || std::is_same_v<T, Float16>;

// The type in which elements of T are computed.
template <typename T>
using Wide = std::conditional_t<is_half<T>, float, T>;

using HalfBits = Vec<uint16_t, kVectorBytes / 2>;

template <typename T>
FASTEXEC_INLINE Vec<float> widen(HalfBits bits) {
  constexpr bool is_brain = std::is_same_v<T, BFloat16>;
#if defined(__AVX512F__)
  return is_brain ? (Vec<float>)((Vec<uint32_t>)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits) << 16)
                  : _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32
  return is_brain ? (Vec<float>)((Vec<uint32_t>)_mm256_cvtepu16_epi32((__m128i)bits) << 16)
                  : _mm256_cvtph_ps((__m128i)bits);
#elif defined(FASTEXEC_NEON)
  return is_brain ? neon::from_bfloat16(bits) : neon::from_float16(bits);
#else
  const Vec<uint32_t> word = __builtin_convertvector(bits, Vec<uint32_t>);
  if constexpr (is_brain) return (Vec<float>)(word << 16);
  // The product moves the exponent's bias, and normalises what is subnormal.
  const Vec<uint32_t> magnitude = (word & 0x7fff) << 13;
  const auto finite = (Vec<uint32_t>)((Vec<float>)magnitude * 0x1p112f);
  return (Vec<float>)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (word & 0x8000) << 16);
#endif
}

// Rounds to the nearest, ties to even.
template <typename T>
FASTEXEC_INLINE HalfBits narrow(Vec<float> value) {
  const auto word = (Vec<uint32_t>)value;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Vec<uint32_t> rounded = (word + 0x7fff + (word >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? rounded : splat<uint32_t>(0x7fc0), HalfBits);
  } else {
#if defined(__AVX512F__)
    return (HalfBits)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32
    return (HalfBits)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(FASTEXEC_NEON)
    return neon::to_float16(value);
#else
    const Vec<uint32_t> magnitude = word & 0x7fffffff;
    const Vec<uint32_t> normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Adding one half leaves the bits of a subnormal result, rounded, at the end of the sum.
    const Vec<uint32_t> tiny = (Vec<uint32_t>)((Vec<float>)magnitude + 0.5f) - 0x3f000000;
    const Vec<uint32_t> huge = magnitude > 0x7f800000 ? splat<uint32_t>(0x7e00) : splat<uint32_t>(0x7c00);
    const Vec<uint32_t> bits = magnitude >= 0x47800000 ? huge : magnitude < 0x38800000 ? tiny : normal;
    return __builtin_convertvector(bits | (word >> 16 & 0x8000), HalfBits);
#endif
  }
}

template <typename T>
FASTEXEC_INLINE Vec<Wide<T>> load_wide(const T* from) {
  if constexpr (is_half<T>) {
    return widen<T>(read<HalfBits>(from));
  } else {
    return load(from);
  }
}

template <typename T>
FASTEXEC_INLINE Vec<Wide<T>> load_wide(const T* from, Index count) {
  if constexpr (is_half<T>) {
    const Vec<uint16_t> bits = load(reinterpret_cast<const uint16_t*>(from), count);
    return widen<T>(read<HalfBits>(&bits));
  } else {
    return load(from, count);
  }
}

template <typename T>
FASTEXEC_INLINE void store_narrow(T* to, Vec<Wide<T>> value) {
  if constexpr (is_half<T>) {
    write(to, narrow<T>(value));
  } else {
    store(to, value);
  }
}

template <typename T>
FASTEXEC_INLINE void store_narrow(T* to, Vec<Wide<T>> value, Index count) {
  if constexpr (is_half<T>) {
    Vec<uint16_t> bits{};
    write(&bits, narrow<T>(value));
    store(reinterpret_cast<uint16_t*>(to), bits, count);
  } else {
    store(to, value, count);
  }
}

template <typename T>
FASTEXEC_INLINE Wide<T> read_wide(const T* from) {
  if constexpr (is_half<T>) {
    return widen<T>(HalfBits{read<uint16_t>(from)})[0];
  } else {
    return read<T>(from);
  }
}

template <typename T>
FASTEXEC_INLINE void write_narrow(T* to, Wide<T> value) {
  if constexpr (is_half<T>) {
    write(to, narrow<T>(splat(value))[0]);
  } else {
    write(to, value);
  }
}

// Returns visit(T{}) for the type of a floating dtype, or else the default of what that returns.
template <typename Visit>
auto for_floating(DType dtype, Visit visit) -> decltype(visit(float{})) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kFloat64) return visit(double{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return {};
}

}  // namespace fastexec
