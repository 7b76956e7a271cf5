// Products of rows of int8 activations with a packed panel of int8 weights, on x86. Neither way saturates.
//
// A *quartet* is four adjacent bytes of the depth. A packed panel has, for each quartet, those of all its columns side
// by side, made unsigned by adding 128. Each quartet of a row is broadcast, so the lanes of a sum are different
// columns.

#pragma once

#include "arch/int8_dots.h"
#include "arch/registers.h"

namespace fastexec::int8 {

constexpr Index kTileRows = 6, kPanelVectors = kRegisters == 32 ? 4 : 2, kPanel = kPanelVectors * kLanes<uint32_t>;
// From a row of sums to the next.
constexpr Index kSumsStride = 4 * kPanel;

// One activation that is taken out of its row: a quartet whose other bytes are 0, and where its weights are in a panel.
struct Outlier {
  uint32_t quartet, place;
};

// A few rows of activations. The last three members are for `InHalves`.
struct Tile {
  const int8_t* activations;
  Index depth;  // whole vectors, and also the stride of the rows
  Index bundle;
  const int16_t* corrections;
  const Outlier* const* outliers;  // where those of each row begin, and those of the last row end
};

// Prefetches two lines at a time.
struct Lookahead {
  const char* next;
  Index step;

  FASTEXEC_INLINE void advance() {
    __builtin_prefetch(next += step, 0, 2);
    __builtin_prefetch(next += step, 0, 2);
  }
};

FASTEXEC_INLINE Vec<uint32_t> broadcast_quartet(const void* from) { return splat(read<uint32_t>(from)); }

// The lanes of four vectors, each of which fits in a byte, as one vector.
FASTEXEC_INLINE Vec<int8_t> as_bytes(const Vec<int32_t> (&parts)[4]) {
#if defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)parts[0], (__m256i)parts[1]),
                                           _mm256_packs_epi32((__m256i)parts[2], (__m256i)parts[3]));
  return (Vec<int8_t>)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#else
  Vec<int8_t, kVectorBytes / 4> bytes[4];
  FASTEXEC_UNROLL for (Index at = 0; at < 4; ++at) bytes[at] =
      __builtin_convertvector(parts[at], Vec<int8_t, kVectorBytes / 4>);
  return read<Vec<int8_t> >(bytes);
#endif
}

#ifdef FASTEXEC_HAS_QUARTETS
// With VNNI, the sums are of 32 bits all along.
struct InWords {
  static constexpr bool kHasBundles = false;

  template <Index Rows>
  static void multiply(uint32_t* to, const Tile& tile, const uint8_t* panel, Lookahead& given_ahead) {
    Lookahead ahead = given_ahead;
    Vec<uint32_t> sums[Rows][kPanelVectors] = {};
    for (Index k = 0, depth = tile.depth; k < depth; k += 4, panel += 4 * kPanel) {
      ahead.advance();
      FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
        const Vec<uint32_t> x = broadcast_quartet(tile.activations + r * depth + k);
        FASTEXEC_UNROLL for (Index v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = Quartets::add(sums[r][v], reinterpret_cast<const int8_t*>(&x), load(panel + v * kVectorBytes));
        }
      }
    }
    given_ahead = ahead;
    FASTEXEC_UNROLL for (Index at = 0; at < Rows * kPanelVectors; ++at) {
      const Index r = at / kPanelVectors, v = at % kPanelVectors;
      store(to + r * kSumsStride + v * kLanes<uint32_t>, sums[r][v]);
    }
  }
};
#endif

#ifdef FASTEXEC_HAS_PAIRS
// Without VNNI, widening each product to 32 bits takes as long as making it. So the products of a *bundle* of quartets
// are first added in 16 bits. A bundle is one lane of several adjacent vectors of a row.
//
// Such a sum wraps around freely, and it starts at a *correction* that takes off what the weights' offset adds. It ends
// as the true sum if that fits, which it does if the magnitudes of its activations add up to at most 255. Activations
// that would break this rule, or that of `Pairs`, are taken out as outliers, and added one by one.
struct InHalves {
  static constexpr bool kHasBundles = true;

  // Each lane is the sum of two neighbouring products.
  static FASTEXEC_INLINE Vec<int16_t> pairs(Vec<uint8_t> first, Vec<int8_t> second) {
    Vec<int16_t> sums;
    asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(first), "v"(second));
    return sums;
  }

  // Bit 2 * i says whether lane i of a comparison holds, and the other bits are 0.
  static FASTEXEC_INLINE uint64_t lanes_of(Vec<int16_t> mask) {
#ifdef __AVX512BW__
    return _mm512_movepi8_mask((__m512i)mask) & 0x5555555555555555;
#else
    return _mm256_movemask_epi8((__m256i)mask) & 0x55555555;
#endif
  }

  template <Index Rows>
  static void multiply(uint32_t* to, const Tile& tile, const uint8_t* panel, Lookahead& given_ahead) {
    constexpr Index kWords = kLanes<uint32_t>;
    Lookahead ahead = given_ahead;
    FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
      FASTEXEC_UNROLL for (Index v = 0; v < kPanelVectors; ++v)
          store(to + r * kSumsStride + v * kWords, Vec<uint32_t>{});
    }
    const int16_t* corrections = tile.corrections;
    const Index depth = tile.depth, length = tile.bundle * kVectorBytes;
    for (Index first = 0; first < depth; first += length, corrections += (Rows - 1) * kLanes<int16_t>) {
      const int8_t* const end = tile.activations + std::min(first + length, depth);
      for (Index k = first; k < first + kVectorBytes; k += 4, corrections += 2) {
        Vec<uint32_t> halves[Rows][kPanelVectors];
        FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
          FASTEXEC_UNROLL for (auto& each : halves[r]) each = broadcast_quartet(corrections + r * kLanes<int16_t>);
        }
        ahead.advance();
        const int8_t *x = tile.activations + k, *lower = x + 3 * depth;
        const uint8_t* weights = panel + k * kPanel;
        do {
          Vec<uint8_t> held[kPanelVectors];
          FASTEXEC_UNROLL for (Index v = 0; v < kPanelVectors; ++v) held[v] = load(weights + v * kVectorBytes);
          FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
            const Vec<uint32_t> quartet = broadcast_quartet((r < 3 ? x : lower) + r % 3 * depth);
            FASTEXEC_UNROLL for (Index v = 0; v < kPanelVectors; ++v) halves[r][v] =
                add(halves[r][v], held[v], quartet);
          }
          x += kVectorBytes, lower += kVectorBytes, weights += kVectorBytes * kPanel;
          forget_origin(x), forget_origin(lower);
        } while (x < end);
        forget_origin(to);
        FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
          FASTEXEC_UNROLL for (Index v = 0; v < kPanelVectors; ++v)
              add_to(to + r * kSumsStride + v * kWords, halves[r][v]);
        }
      }
    }
    given_ahead = ahead;
    const Outlier* outlier = tile.outliers[0];
    for (Index r = 0; r < Rows; ++r) {
      for (; outlier != tile.outliers[r + 1]; ++outlier) {
        const auto x = (Vec<int8_t>)splat(outlier->quartet);
        FASTEXEC_UNROLL for (Index v = 0; v < kPanelVectors; ++v) {
          add_to(to + r * kSumsStride + v * kWords,
                 (Vec<uint32_t>)pairs(load(panel + outlier->place + v * kVectorBytes), x));
        }
      }
    }
  }

 private:
  // As one statement, or g++ makes all the products of a tile first, and runs out of registers.
  static FASTEXEC_INLINE Vec<uint32_t> add(Vec<uint32_t> halves, Vec<uint8_t> weights, Vec<uint32_t> quartet) {
    Vec<int16_t> products;
    asm volatile(
        "vpmaddubsw %[x], %[w], %[products]\n"
        "vpaddw %[products], %[sums], %[sums]"
        : [sums] "+v"(halves), [products] "=&v"(products)
        : [x] "v"(quartet), [w] "v"(weights));
    return halves;
  }

  static FASTEXEC_INLINE void add_to(uint32_t* sums, Vec<uint32_t> halves) {
    static constexpr Vec<int16_t> kOnes = Vec<int16_t>{} + 1;
    asm volatile(
        "vpmaddwd %[ones], %[halves], %[halves]\n"
        "vpaddd %[sums], %[halves], %[halves]\n"
        "vmovups %[halves], %[sums]"
        : [sums] "+m"(*reinterpret_cast<Vec<uint32_t>*>(sums)), [halves] "+v"(halves)
        : [ones] "m"(kOnes));
  }
};
#endif

}  // namespace fastexec::int8
