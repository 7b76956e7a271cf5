// Dot products of packed rows of activations with rows of int8 weights, which are read where they lie.
//
// Each way to multiply is a struct with the same members. None of them saturates, whatever the values.
// Integer sums wrap around as int32 does, which takes a depth of 2^17.

#pragma once

#include "arch/int8_neon.h"
#include "arch/quads.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif
#if defined(__AVX2__) && !defined(FASTEXEC_EMULATES_VNNI)
#include <cpuid.h>
#endif

namespace fastexec::int8 {

using products::Quad;

// Weights are converted to float as they are loaded. This serves activations that are not quantized.
struct Floats {
  using Activation = float;
  using Sum = float;
  static constexpr Index kTallestTile = kRegisters == 32 ? 6 : 3;
  static constexpr int kWeightOffset = 0;
  static constexpr bool kSplits = false;

  static FASTEXEC_INLINE Vec<float> weights(const int8_t* from) {
#if defined(__AVX512F__)
    return __builtin_convertvector((Vec<int32_t>)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)), Vec<float>);
#elif defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#elif defined(FASTEXEC_NEON)
    return neon::floats_of(from);
#else
    const auto halves = __builtin_convertvector(read<Vec<int8_t, kLanes<float>>>(from), Vec<int16_t, kVectorBytes / 2>);
    return __builtin_convertvector(__builtin_convertvector(halves, Vec<int32_t>), Vec<float>);
#endif
  }

  static FASTEXEC_INLINE Vec<float> add(Vec<float> sum, const float* x, Vec<float> w) {
    return multiply_add(load(x), w, sum);
  }
};

// Both sides are widened to 16 bits, and each lane of the sum takes two products. It needs no particular instruction.
struct Words {
  using Activation = int16_t;
  using Sum = uint32_t;
  static constexpr Index kTallestTile = 6;
  static constexpr int kWeightOffset = 0;
  static constexpr bool kSplits = false;

  static FASTEXEC_INLINE Vec<int16_t> weights(const int8_t* from) {
    return __builtin_convertvector(read<Vec<int8_t, kLanes<int16_t>>>(from), Vec<int16_t>);
  }

  static FASTEXEC_INLINE Vec<Sum> add(Vec<Sum> sum, const int16_t* x, Vec<int16_t> w) {
#if defined(__SSE2__) && FASTEXEC_VECTOR_BYTES == 16
    return sum + (Vec<Sum>)_mm_madd_epi16((__m128i)load(x), (__m128i)w);
#elif defined(FASTEXEC_NEON)
    return (Vec<Sum>)neon::add_products((int32x4_t)sum, load(x), w);
#else
    const auto products = (Vec<Sum>)(load(x) * w);  // each fits in 16 bits
    return sum + (Vec<Sum>)(((Vec<int32_t>)(products << 16) >> 16) + ((Vec<int32_t>)products >> 16));
#endif
  }
};

// The instructions for bytes multiply an unsigned one by a signed one. The weights are made unsigned by adding 128, so
// the caller takes 128 times the sum of a row's activations off its results.
struct Bytes {
  using Activation = int8_t;
  using Sum = uint32_t;
  static constexpr Index kTallestTile = 6;
  static constexpr int kWeightOffset = 128;

  static FASTEXEC_INLINE Vec<uint8_t> weights(const int8_t* from) { return read<Vec<uint8_t>>(from) ^ 0x80; }
};

#if defined(__AVX512BW__) || (defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32)
#define FASTEXEC_HAS_PAIRS

// `vpmaddubsw` adds two neighbouring products in 16 bits, where they could saturate. They cannot if the two activations
// add up to at most 128 in magnitude, since 255 * 128 fits. Few pairs are larger, as a row is scaled by its largest
// element. A vector that has one is split into two halves, of which the second is an `Extra` step for that row alone.
struct Pairs : Bytes {
  static constexpr bool kSplits = true;

  static FASTEXEC_INLINE bool may_saturate(Vec<int8_t> x) {
#ifdef __AVX512BW__
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_set1_epi8(1), (__m512i)x);
    return _mm512_cmpgt_epi16_mask(_mm512_abs_epi16(pairs), _mm512_set1_epi16(128)) != 0;
#else
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), (__m256i)x);
    return _mm256_movemask_epi8(_mm256_cmpgt_epi16(_mm256_abs_epi16(pairs), _mm256_set1_epi16(128))) != 0;
#endif
  }

  // The constant stays in memory, since a tile needs all other registers.
  static FASTEXEC_INLINE Vec<uint8_t> weights(const int8_t* from) {
    static constexpr Vec<uint8_t> kSignBits = Vec<uint8_t>{} + 0x80;
    Vec<uint8_t> w = read<Vec<uint8_t>>(from);
    asm("vxorps %1, %0, %0" : "+v"(w) : "m"(kSignBits));
    return w;
  }

  // As one statement, or g++ makes all the products of a tile first, and runs out of registers.
  static FASTEXEC_INLINE Vec<Sum> add(Vec<Sum> sum, const int8_t* x, Vec<uint8_t> w) {
    Vec<Sum> products;
    asm("vpmaddubsw %[x], %[w], %[products]\n"
        "vpmaddwd %[ones], %[products], %[products]\n"
        "vpaddd %[products], %[sum], %[sum]"
        : [sum] "+v"(sum), [products] "=&v"(products)
        : [x] "m"(*reinterpret_cast<const Vec<int8_t>*>(x)), [w] "v"(w), [ones] "v"(Vec<int16_t>{} + 1));
    return sum;
  }
};
#endif

// Whether the assembler knows the VNNI instruction for this width of vector.
#if defined(FASTEXEC_EMULATES_VNNI) || defined(__AVX512BW__) || \
    (defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32 && (__GNUC__ >= 11 || __clang_major__ >= 13))
#define FASTEXEC_HAS_QUARTETS

// VNNI adds four products in 32 bits. The tests define FASTEXEC_EMULATES_VNNI, so that all but this one instruction
// runs on a processor that lacks it.
struct Quartets : Bytes {
  static constexpr bool kSplits = false;

  static bool is_available() {
#ifdef FASTEXEC_EMULATES_VNNI
    return true;
#else
    static const bool answer = [] {
      unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
      __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
      if (kVectorBytes == 64) return (ecx >> 11 & 1) != 0;                                   // AVX512-VNNI
      return eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);  // AVX-VNNI
    }();
    return answer;
#endif
  }

  static FASTEXEC_INLINE Vec<Sum> add(Vec<Sum> sum, const int8_t* activations, Vec<uint8_t> w) {
    const Vec<int8_t> x = load(activations);
#if defined(FASTEXEC_EMULATES_VNNI)
    for (int shift = 0; shift < 32; shift += 8) {
      sum += ((Vec<Sum>)w >> shift & 0xff) * (Vec<Sum>)((Vec<int32_t>)((Vec<Sum>)x << (24 - shift)) >> 24);
    }
#elif defined(__AVX512BW__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#endif
    return sum;
  }
};
#endif

// More activations for the weights from `k` on.
struct Extra {
  alignas(kVectorBytes) int8_t activations[kVectorBytes];
  Index k;
};

// A few rows of activations, times a block of the weight's rows, each of which gives a column of sums.
struct Dots {
  void* sums;  // its rows have room for a multiple of four columns
  const void* activations;
  const int8_t* weights;
  Index columns, depth;  // the depth is whole vectors of activations
  Index sums_stride, weight_stride;
  const Extra* const* extras = nullptr;  // where those of each row begin, and those of the last row end
};

// With up to this many rows memory sets the time, and it is fastest when it serves several streams that lie far apart.
// So the columns of such a tile come from different quarters of the block.
constexpr Index kMostStreamedRows = 2;
// Taller tiles prefetch this far ahead, since the processor's own prefetcher is slow to follow their short rows.
constexpr Index kPrefetchBytes = 4096;
// Each stream is prefetched too. On Zen 5, leads from 1 to 3 KB all read a decoder's weights a sixth faster than none.
constexpr Index kStreamLeadBytes = 2048;

template <typename Way, Index Rows>
void multiply_rows(const Dots& dots) {
  using Activation = typename Way::Activation;
  using Sum = typename Way::Sum;
  constexpr Index kColumns = Rows * 4 <= kRegisters * 3 / 4 ? 4 : 2, kStep = kLanes<Activation>;
  const Index depth = dots.depth, columns = dots.columns, stride = dots.sums_stride;
  const Activation* const activations = static_cast<const Activation*>(dots.activations);
  constexpr bool kStreams = Rows <= kMostStreamedRows;
  const Index tiles = ceil_div(columns, kColumns), gap = kStreams ? tiles : 1;
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index column = kStreams ? tile : tile * kColumns;
    const int8_t* weights[kColumns];
    FASTEXEC_UNROLL for (Index c = 0; c < kColumns; ++c) {
      weights[c] = dots.weights + std::min(column + c * gap, columns - 1) * dots.weight_stride;
    }
    const int8_t* ahead = weights[0] + kPrefetchBytes + kColumns * dots.weight_stride;
    const Activation* x = activations;
    Vec<Sum> sums[round_up(Rows * kColumns, 4)] = {};
    if (depth <= 0) __builtin_unreachable();
    for (Index k = 0; k < depth; k += kStep, x += Rows * kStep) {
      FASTEXEC_UNROLL for (Index at = 0; !kStreams && at < kColumns * kStep; at += kCacheLine)
          __builtin_prefetch(ahead + at);
      ahead += kColumns * kStep;
      if (kStreams && k % kCacheLine == 0) {
        FASTEXEC_UNROLL for (const int8_t* stream : weights) __builtin_prefetch(stream + k + kStreamLeadBytes);
      }
      // The shorter side of the tile stays in registers.
      if constexpr (kColumns <= Rows) {
        decltype(Way::weights(nullptr)) held[kColumns];
        FASTEXEC_UNROLL for (Index c = 0; c < kColumns; ++c) held[c] = Way::weights(weights[c] + k);
        FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
          FASTEXEC_UNROLL for (Index c = 0; c < kColumns; ++c) {
            sums[r * kColumns + c] = Way::add(sums[r * kColumns + c], x + r * kStep, held[c]);
          }
        }
      } else {
        FASTEXEC_UNROLL for (Index c = 0; c < kColumns; ++c) {
          const auto weight = Way::weights(weights[c] + k);
          FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
            sums[r * kColumns + c] = Way::add(sums[r * kColumns + c], x + r * kStep, weight);
          }
        }
      }
    }
    if constexpr (Way::kSplits) {
      const Extra* extra = dots.extras[0];
      FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
        for (; extra != dots.extras[r + 1]; ++extra) {
          FASTEXEC_UNROLL for (Index c = 0; c < kColumns; ++c) {
            Vec<Sum>& sum = sums[r * kColumns + c];
            sum = Way::add(sum, extra->activations, Way::weights(weights[c] + extra->k));
          }
        }
      }
    }
    Sum* to = static_cast<Sum*>(dots.sums) + column;
    FASTEXEC_UNROLL for (Index at = 0; at < Rows * kColumns; at += 4) {
      const Quad<Sum> four = products::sums_of<Sum>(sums[at], sums[at + 1], sums[at + 2], sums[at + 3]);
      if constexpr (kStreams) {
        FASTEXEC_UNROLL for (Index c = 0; c < 4; ++c) to[at / 4 * stride + c * gap] = four[c];
      } else if constexpr (kColumns == 4) {
        write(to + at / 4 * stride, four);
      } else {
        const auto pairs = (Vec<double, 16>)four;
        write(to + at / 2 * stride, pairs[0]);
        if (at / 2 + 1 < Rows) write(to + (at / 2 + 1) * stride, pairs[1]);
      }
    }
  }
}

// The activations of a tile are interleaved: a vector of each of its rows, then the next vector of each.
template <typename Way>
void multiply(const Dots& dots, Index rows) {
  [&]<size_t... Less>(std::index_sequence<Less...>) {
    static constexpr void (*kByRows[])(const Dots&) = {multiply_rows<Way, Less + 1>...};
    kByRows[rows - 1](dots);
  }(std::make_index_sequence<Way::kTallestTile>{});
}

}  // namespace fastexec::int8
