// Moving data into, out of and across vectors: all that depends on the instruction set.
// A "quad" is four adjacent lanes, within which shuffles are cheapest.

namespace fastexec {

constexpr Index kQuads = kLanes / 4;

#if FASTEXEC_X86

template <Index Stride>
FASTEXEC_INLINE __m128 load_quad(const float* source, Index count) {
  if (count == 4 && Stride == 1) return _mm_loadu_ps(source);
  return _mm_setr_ps(source[0], count > 1 ? source[Stride] : 0.f, count > 2 ? source[2 * Stride] : 0.f,
                     count > 3 ? source[3 * Stride] : 0.f);
}

template <Index Stride>
FASTEXEC_INLINE void store_quad(float* target, __m128 quad, Index count) {
  if (count == 4 && Stride == 1) return _mm_storeu_ps(target, quad);
  FASTEXEC_UNROLL for (Index lane = 0; lane < count; ++lane) target[lane * Stride] = quad[lane];
}

#endif

#if defined(CPU_CAPABILITY_AVX512)

using NativeVec = __m512;

// A masked store cannot be forwarded to the next load, so the shortest rows do without masks.
FASTEXEC_INLINE Vec load_first(const float* source, Index count) {
  if (__builtin_constant_p(count) && count <= 4) return _mm512_zextps128_ps512(load_quad<1>(source, count));
  if (__builtin_constant_p(count) && count == 8) return _mm512_zextps256_ps512(_mm256_loadu_ps(source));
  return Vec::loadu(source, count);
}

FASTEXEC_INLINE void store_first(float* target, Vec values, Index count) {
  if (__builtin_constant_p(count) && count <= 4) store_quad<1>(target, _mm512_castps512_ps128(values), count);
  else if (__builtin_constant_p(count) && count == 8) _mm256_storeu_ps(target, _mm512_castps512_ps256(values));
  else values.store(target, count);
}

FASTEXEC_INLINE Vec repeat_quad(__m128 quad) { return _mm512_broadcast_f32x4(quad); }

template <int Order>
FASTEXEC_INLINE Vec shuffle_in_quads(Vec a, Vec b) { return _mm512_shuffle_ps(a, b, Order); }

FASTEXEC_INLINE __m128 quad_of(Vec values, Index quad) {
  return quad == 0   ? _mm512_castps512_ps128(values)
         : quad == 1 ? _mm512_extractf32x4_ps(values, 1)
         : quad == 2 ? _mm512_extractf32x4_ps(values, 2)
                     : _mm512_extractf32x4_ps(values, 3);
}

FASTEXEC_INLINE Vec join_quads(const __m128 (&quads)[4]) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_set_m128(quads[1], quads[0])),
                            _mm256_set_m128(quads[3], quads[2]), 1);
}

FASTEXEC_INLINE __m128 sum_of_quads(Vec values) {
  const __m256 halves = _mm256_add_ps(_mm512_castps512_ps256(values), _mm512_extractf32x8_ps(values, 1));
  return _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
}

#elif defined(CPU_CAPABILITY_AVX2)

using NativeVec = __m256;

FASTEXEC_INLINE Vec load_first(const float* source, Index count) {
  if (count == kLanes) return Vec::loadu(source);
  if (__builtin_constant_p(count) && count <= 4) return _mm256_zextps128_ps256(load_quad<1>(source, count));
  const __m256i wanted = _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return _mm256_maskload_ps(source, wanted);
}

// AVX2's masked store is microcoded on AMD, so the lanes go in pieces of four, two and one.
FASTEXEC_INLINE void store_first(float* target, Vec values, Index count) {
  if (count == kLanes) return values.store(target);
  __m128 rest = _mm256_castps256_ps128(values);
  if (count & 4) {
    _mm_storeu_ps(target, rest);
    rest = _mm256_extractf128_ps(values, 1);
  }
  if (count & 2) {
    _mm_storeu_si64(target + (count & 4), _mm_castps_si128(rest));
    rest = _mm_movehl_ps(rest, rest);
  }
  if (count & 1) _mm_store_ss(target + count - 1, rest);
}

FASTEXEC_INLINE Vec repeat_quad(__m128 quad) { return _mm256_set_m128(quad, quad); }

template <int Order>
FASTEXEC_INLINE Vec shuffle_in_quads(Vec a, Vec b) { return _mm256_shuffle_ps(a, b, Order); }

FASTEXEC_INLINE __m128 quad_of(Vec values, Index quad) {
  return quad == 0 ? _mm256_castps256_ps128(values) : _mm256_extractf128_ps(values, 1);
}

FASTEXEC_INLINE Vec join_quads(const __m128 (&quads)[2]) { return _mm256_set_m128(quads[1], quads[0]); }

FASTEXEC_INLINE __m128 sum_of_quads(Vec values) { return _mm_add_ps(quad_of(values, 0), quad_of(values, 1)); }

#else

FASTEXEC_INLINE Vec load_first(const float* source, Index count) {
  float lanes[kLanes] = {};
  std::memcpy(lanes, source, count * sizeof(float));
  return Vec::loadu(lanes);
}

FASTEXEC_INLINE void store_first(float* target, Vec values, Index count) { values.store(target, count); }

#endif

// Reads `count` floats that lie `Stride` apart. The other lanes are zero, unless `Stride` is.
template <Index Stride = 1>
FASTEXEC_INLINE Vec load(const float* source, Index count = kLanes) {
  if constexpr (Stride == 0) {
    return Vec(*source);
  } else if constexpr (Stride == 1) {
    return load_first(source, count);
  } else {
    float lanes[kLanes] = {};
    for (Index lane = 0; lane < count; ++lane) lanes[lane] = source[lane * Stride];
    return Vec::loadu(lanes);
  }
}

template <Index Stride = 1>
FASTEXEC_INLINE void store(float* target, Vec values, Index count = kLanes) {
  if constexpr (Stride == 1) {
    store_first(target, values, count);
  } else {
    float lanes[kLanes];
    values.store(lanes);
    for (Index lane = 0; lane < count; ++lane) target[lane * Stride] = lanes[lane];
  }
}

template <Index TargetStride, Index SourceStride>
FASTEXEC_INLINE void copy(float* target, const float* source, Index count) {
  Index i = 0;
  if constexpr (TargetStride == 1 && SourceStride == 1) {
    FASTEXEC_KEEP_LOOP
    for (; i + kLanes <= count; i += kLanes) store(target + i, load(source + i));
    if (i < count) store(target + i, load(source + i, count - i), count - i);
  } else {
    for (; i < count; ++i) target[i * TargetStride] = source[i * SourceStride];
  }
}

// For a value with several uses: g++ would otherwise load it again in each, and loads are the scarcer resource.
FASTEXEC_INLINE Vec in_register(Vec value) {
#if FASTEXEC_X86
  NativeVec native = value;
  asm("" : "+v"(native));
  return native;
#else
  return value;
#endif
}

// Either may miss a NaN.
FASTEXEC_INLINE Vec larger(Vec a, Vec b) { return at::vec::clamp_min(a, b); }
FASTEXEC_INLINE float larger(float a, float b) { return a < b ? b : a; }

// `combine` takes two vectors or two floats. ATen's portable reduction spends a whole vector on each lane.
template <typename Combine>
FASTEXEC_INLINE float reduce_lanes(Vec values, Combine combine) {
#if FASTEXEC_X86
  return at::vec::vec_reduce_all<float>(combine, values);
#else
  float lanes[kLanes];
  values.store(lanes);
  return std::accumulate(lanes + 1, lanes + kLanes, lanes[0], combine);
#endif
}

FASTEXEC_INLINE float sum_of_lanes(Vec values) { return reduce_lanes(values, std::plus<>{}); }

#if FASTEXEC_X86

// Lane j of each quad of the result is the sum of that quad in vectors[j].
FASTEXEC_INLINE Vec fold_quads(const Vec* vectors) {
  const auto add_halves = [](Vec a, Vec b) FASTEXEC_INLINED {
    return shuffle_in_quads<_MM_SHUFFLE(1, 0, 1, 0)>(a, b) + shuffle_in_quads<_MM_SHUFFLE(3, 2, 3, 2)>(a, b);
  };
  const Vec low = add_halves(vectors[0], vectors[1]), high = add_halves(vectors[2], vectors[3]);
  return shuffle_in_quads<_MM_SHUFFLE(2, 0, 2, 0)>(low, high) + shuffle_in_quads<_MM_SHUFFLE(3, 1, 3, 1)>(low, high);
}

#endif

// Stores, or adds to what is there, the sum of the lanes of each of the first `count` of four vectors.
template <Index Stride>
FASTEXEC_INLINE void store_sums(float* target, const Vec* vectors, Index count, bool accumulate) {
#if FASTEXEC_X86
  __m128 sums = sum_of_quads(fold_quads(vectors));
  if (accumulate) sums = _mm_add_ps(sums, load_quad<Stride>(target, count));
  store_quad<Stride>(target, sums, count);
#else
  for (Index i = 0; i < count; ++i) {
    target[i * Stride] = sum_of_lanes(vectors[i]) + (accumulate ? target[i * Stride] : 0.f);
  }
#endif
}

}  // namespace fastexec
