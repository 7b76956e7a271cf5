// Moving data across the lanes of vectors. A quad is four adjacent lanes, within which shuffles are cheapest.

#pragma once

#include <utility>

#include "arch/vector.h"

namespace fastexec::products {

template <typename T>
using Quad = Vec<T, 4 * sizeof(T)>;

// It is 0 where a vector is too narrow for one.
template <typename T>
constexpr Index kQuads = kLanes<T> / 4;

// Lane i of the result is lane source(i) of `first` and `second`, laid end to end.
template <auto source, typename V>
FASTEXEC_INLINE V shuffle(V first, V second) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) __attribute__((always_inline)) {
#ifdef __clang__
    return __builtin_shufflevector(first, second, source(Lane)...);
#else
    return __builtin_shuffle(first, second, decltype(first < second){source(Lane)...});
#endif
  }(std::make_index_sequence<sizeof(V) / sizeof(first[0])>{});
}

constexpr int lane_in_quad(int lane) { return lane % 4; }

// The same choice in every quad: 0 to 3 are lanes of `first`, and 4 to 7 lanes of `second`.
template <int A, int B, int C, int D, typename V>
FASTEXEC_INLINE V shuffle_quads(V first, V second) {
  constexpr auto source = [](int lane) {
    const int choice = lane % 4 == 0 ? A : lane % 4 == 1 ? B : lane % 4 == 2 ? C : D;
    return lane / 4 * 4 + choice % 4 + choice / 4 * int{sizeof(V) / sizeof(V{}[0])};
  };
  return shuffle<source>(first, second);
}

template <typename T>
FASTEXEC_INLINE Quad<T> quad_of(const Vec<T>& value, Index quad) {
  return read<Quad<T>>(reinterpret_cast<const char*>(&value) + quad * sizeof(Quad<T>));
}

// Four adjacent elements, in every quad.
template <typename S>
FASTEXEC_INLINE Vec<Wide<S>> repeat_quad(const S* from) {
  if constexpr (is_half<S>) {
    return widen<S>((HalfBits)(Vec<uint64_t, sizeof(HalfBits)>{} + read<uint64_t>(from)));
  } else {
#if defined(__AVX512F__)
    if constexpr (sizeof(S) == 4) return _mm512_maskz_broadcast_f32x4(0xffff, read<__m128>(from));
    if constexpr (sizeof(S) == 8) return _mm512_maskz_broadcast_f64x4(0xff, read<__m256d>(from));
#elif defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32
    if constexpr (sizeof(S) == 4) return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#endif
    Quad<S> quads[kQuads<S>];
    FASTEXEC_UNROLL for (Quad<S>& quad : quads) quad = read<Quad<S>>(from);
    return read<Vec<S>>(quads);
  }
}

// Quad q of the result is the four elements at address(q).
template <typename S, int Count = kQuads<Wide<S>>, typename Address>
FASTEXEC_INLINE Vec<Wide<S>> gather_quads(Address address) {
  if constexpr (Count == 1) {
    return repeat_quad<S>(address(0));
  } else {
    constexpr auto source = [](int lane) { return lane / 4 == Count - 1 ? lane + int{kLanes<Wide<S>>} : lane; };
    return shuffle<source>(gather_quads<S, Count - 1>(address), repeat_quad<S>(address(Count - 1)));
  }
}

// Transposes the 4 x 4 matrix that the four vectors have in each quad.
template <typename V>
FASTEXEC_INLINE void transpose_quads(V (&rows)[4]) {
  const V a = shuffle_quads<0, 4, 1, 5>(rows[0], rows[1]), b = shuffle_quads<2, 6, 3, 7>(rows[0], rows[1]);
  const V c = shuffle_quads<0, 4, 1, 5>(rows[2], rows[3]), d = shuffle_quads<2, 6, 3, 7>(rows[2], rows[3]);
  rows[0] = shuffle_quads<0, 1, 4, 5>(a, c);
  rows[1] = shuffle_quads<2, 3, 6, 7>(a, c);
  rows[2] = shuffle_quads<0, 1, 4, 5>(b, d);
  rows[3] = shuffle_quads<2, 3, 6, 7>(b, d);
}

// Quad j of vector i trades places with quad i of vector j. Each round sorts the quads into even and odd ones.
template <typename V, int Count>
FASTEXEC_INLINE void transpose_whole_quads(V (&rows)[Count]) {
  FASTEXEC_UNROLL for (int round = 1; round < Count; round *= 2) {
    V sorted[Count];
    FASTEXEC_UNROLL for (int i = 0; i < Count / 2; ++i) {
      sorted[i] = shuffle<[](int lane) { return lane / 4 * 8 + lane % 4; }>(rows[2 * i], rows[2 * i + 1]);
      sorted[Count / 2 + i] =
          shuffle<[](int lane) { return lane / 4 * 8 + 4 + lane % 4; }>(rows[2 * i], rows[2 * i + 1]);
    }
    FASTEXEC_UNROLL for (int i = 0; i < Count; ++i) rows[i] = sorted[i];
  }
}

// Lane j of each quad of the result is the sum of that quad in the j-th vector.
template <typename V>
FASTEXEC_INLINE V fold_quads(V a, V b, V c, V d) {
  const V low = shuffle_quads<0, 1, 6, 7>(a, b) + shuffle_quads<2, 3, 4, 5>(a, b);
  const V high = shuffle_quads<0, 1, 6, 7>(c, d) + shuffle_quads<2, 3, 4, 5>(c, d);
  return shuffle_quads<0, 2, 4, 6>(low, high) + shuffle_quads<1, 3, 5, 7>(low, high);
}

// Lane j of the result is the sum of the j-th vector.
template <typename T>
FASTEXEC_INLINE Quad<T> sums_of(Vec<T> a, Vec<T> b, Vec<T> c, Vec<T> d) {
  if constexpr (kQuads<T> == 0) {
    return Quad<T>{sum_of_lanes(a), sum_of_lanes(b), sum_of_lanes(c), sum_of_lanes(d)};
  } else {
    const Vec<T> folded = fold_quads(a, b, c, d);
    Quad<T> total = quad_of<T>(folded, 0);
    FASTEXEC_UNROLL for (Index quad = 1; quad < kQuads<T>; ++quad) total += quad_of<T>(folded, quad);
    return total;
  }
}

}  // namespace fastexec::products
