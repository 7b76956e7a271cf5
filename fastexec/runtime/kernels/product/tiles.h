// The loops that compute tiles of a product in registers. S is the type in which b is stored.

#pragma once

#include "arch/product_avx2.h"
#include "arch/quads.h"
#include "product/product.h"

namespace fastexec::products {

constexpr Index kOuterRows = 6, kOuterVectors = kRegisters / 8, kInnerGroups = 3;

// In vectors, for lanes along the columns, and in columns, for lanes along the depth.
constexpr Index widest_tile(Index rows) { return rows <= 2 ? 4 : kOuterVectors; }
constexpr Index inner_tile_width(Index groups) { return groups * 9 < kRegisters ? 8 : 4; }

// For a value with several uses: g++ would otherwise load it again in each, and loads are the scarcer resource.
template <typename V>
FASTEXEC_INLINE V in_register(V value) {
#if defined(__AVX512F__) || (defined(__AVX2__) && FASTEXEC_VECTOR_BYTES == 32)
  asm("" : "+v"(value));
#endif
  return value;
}

// Hides where a value came from, so that g++ keeps the addresses of a loop in the form that they were given.
template <typename T>
FASTEXEC_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

template <typename T>
FASTEXEC_INLINE const T* moved(const T* address, Index bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(address) + bytes);
}

template <typename S, Index Rows, Index Vectors, bool Partial>
FASTEXEC_INLINE void outer_tile(const Sweep<Wide<S>>& sweep, Index column) {
  using T = Wide<S>;
  const Index count = sweep.columns - column, row_stride = sweep.a_row_stride;
  const S* b = reinterpret_cast<const S*>(sweep.b) + column;
  const T* a = sweep.a;
  if (sweep.prefetcher) sweep.prefetcher->advance();
  Vec<T> sums[Rows][Vectors] = {};
  Index steps = sweep.depth;
  do {
    Vec<T> right[Vectors];
    FASTEXEC_UNROLL for (Index j = 0; j < Vectors; ++j) {
      right[j] = Partial ? load_wide(b, count) : load_wide(b + j * kLanes<T>);
      if (Rows > 1 && Rows * Vectors + Vectors < kRegisters) right[j] = in_register(right[j]);
    }
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) {
      const Vec<T> left = splat(read<T>(a + i * row_stride));
      FASTEXEC_UNROLL for (Index j = 0; j < Vectors; ++j) sums[i][j] = multiply_add(left, right[j], sums[i][j]);
    }
    a += sweep.a_depth_stride;
    b += sweep.b_stride;
  } while (--steps);
  if (const T* addend = sweep.addend; addend && sweep.addend_column_stride) {
    addend += column;
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i, addend += sweep.addend_row_stride) {
      FASTEXEC_UNROLL for (Index j = 0; j < Vectors; ++j) {
        sums[i][j] += Partial ? load(addend, count) : load(addend + j * kLanes<T>);
      }
    }
  } else if (addend) {
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i, addend += sweep.addend_row_stride) {
      FASTEXEC_UNROLL for (Index j = 0; j < Vectors; ++j) sums[i][j] += splat(read<T>(addend));
    }
  }
  T* out = sweep.out + column;
  const Index out_stride = sweep.out_stride;
  if constexpr (Partial) {
    Vec<T> rows[Rows];
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) rows[i] = sums[i][0];
    _Pragma("GCC unroll 1") for (Index i = 0; i < Rows; ++i) store(out + i * out_stride, rows[i], count);
  } else {
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i, out += out_stride) {
      FASTEXEC_UNROLL for (Index j = 0; j < Vectors; ++j) store(out + j * kLanes<T>, sums[i][j]);
    }
  }
}

// The rows of b are contiguous, and a has any strides.
template <typename S, Index Rows>
void outer_sweep(const Sweep<Wide<S>>& sweep, Index) {
  constexpr Index lanes = kLanes<Wide<S>>;
  const Index columns = sweep.columns;
  Index column = 0;
  if constexpr (widest_tile(Rows) == 4) {
    for (; column + 4 * lanes <= columns; column += 4 * lanes) outer_tile<S, Rows, 4, false>(sweep, column);
  }
  for (; column + 2 * lanes <= columns; column += 2 * lanes) outer_tile<S, Rows, 2, false>(sweep, column);
  for (; column < columns; column += lanes) {
    if (column + lanes <= columns) {
      outer_tile<S, Rows, 1, false>(sweep, column);
    } else {
      outer_tile<S, Rows, 1, true>(sweep, column);
    }
  }
}

// The way out for tiles that are at the edge or spread out, and for an addend that is a column.
template <typename T>
__attribute__((noinline)) void store_elements(const Sweep<T>& sweep, const T* tile, Index width, Index rows,
                                              Index first) {
  const Index gap = std::max<Index>(sweep.spread, 1);
  for (Index row = 0; row < rows; ++row) {
    for (Index j = 0, column = first; j < width && column < sweep.columns; ++j, column += gap) {
      T sum = tile[row * width + j];
      if (sweep.addend) {
        sum += read<T>(sweep.addend + row * sweep.addend_row_stride + column * sweep.addend_column_stride);
      }
      write(sweep.out + row * sweep.out_stride + column, sum);
    }
  }
}

// The columns of b are contiguous. A vector of a has `Height` rows: one as it lies, or several that were packed.
template <typename S, Index Groups, Index Height, bool InTurns = false>
void inner_sweep(const Sweep<Wide<S>>& sweep, Index rows) {
  using T = Wide<S>;
  if constexpr (kHasTurns<S, Groups, Height> && !InTurns) {
    if (sweep.ahead && 4 * sweep.ahead_step <= kCacheLine && sweep.depth % kTurnDepth == 0) {
      return inner_sweep<S, Groups, Height, true>(sweep, rows);
    }
  }
  constexpr Index width = inner_tile_width(Groups), step = kLanes<T> / Height, lead = Groups == 1 ? 384 : 1024;
  constexpr Index kScale = Height * sizeof(T) / sizeof(S);  // bytes of a for each byte of b
  const Index group_stride = sweep.a_row_stride * Height, whole = sweep.depth / step * step, rest = sweep.depth - whole;
  const char* ahead = sweep.ahead;
  const Index ahead_step = sweep.ahead_step, spread = InTurns ? 0 : sweep.spread;
  const Index b_gap = std::max<Index>(spread, 1) * sweep.b_stride;
  for (Index column = 0; column < (spread ? spread : sweep.columns); column += spread ? 1 : width) {
    const bool is_full = column + width <= sweep.columns;
    const S* b[width] = {reinterpret_cast<const S*>(sweep.b) + column * sweep.b_stride};
    FASTEXEC_UNROLL for (Index j = 1; j < width; ++j) b[j] = b[j - 1] + b_gap;
    if (!is_full) {
      FASTEXEC_UNROLL for (Index j = 1; j < width; ++j) b[j] = column + j < sweep.columns ? b[j] : b[0];
    }
    // One index counts up to 0 from the ends of all rows and columns, which leaves a step no other arithmetic.
    const T* a[Groups];
    FASTEXEC_UNROLL for (Index i = 0; i < Groups; ++i) a[i] = opaque(sweep.a + i * group_stride + whole * Height);
    FASTEXEC_UNROLL for (const S*& end : b) end = opaque(end + whole);
    Vec<T> sums[Groups][width] = {};
    const auto add = [&](Index k, auto is_partial) __attribute__((always_inline)) {
      Vec<T> left[Groups];
      FASTEXEC_UNROLL for (Index i = 0; i < Groups; ++i) {
        left[i] = in_register(is_partial && Height == 1 ? load(a[i], rest) : load(moved(a[i], k * kScale)));
      }
      FASTEXEC_UNROLL for (Index j = 0; j < width; ++j) {
        Vec<T> right;
        if constexpr (is_partial) {
          right = load_wide(b[j], rest);
          if constexpr (Height > 1) right = shuffle<lane_in_quad>(right, right);
        } else if constexpr (Height > 1) {
          right = repeat_quad(moved(b[j], k));
        } else {
          right = load_wide(moved(b[j], k));
        }
        if (Groups > 1) right = in_register(right);
        FASTEXEC_UNROLL for (Index i = 0; i < Groups; ++i) sums[i][j] = multiply_add(left[i], right, sums[i][j]);
      }
    };
    if (!InTurns && rest) add(0, std::true_type{});
    const auto add_all = [&](auto prefetch_at) __attribute__((always_inline)) {
      for (Index k = -whole * Index{sizeof(S)}; k; k += step * sizeof(S)) {
        k = opaque(k);
        prefetch_at(k);
        add(k, std::false_type{});
      }
    };
    if constexpr (InTurns) {
      add_quads_in_turns(sums, a, b, whole, ahead, ahead_step);
    } else if (spread) {
      // g++ drops a call that only prefetches, unless it is inlined first.
      add_all([&](Index k) __attribute__((always_inline)) {
        if (k % kCacheLine) return;
        FASTEXEC_UNROLL for (const S* stream : b) __builtin_prefetch(moved(stream, k + lead));
      });
    } else if (width * step * sizeof(S) > kCacheLine && ahead && ahead_step <= kCacheLine) {
      add_all([&](Index) {
        prefetch(ahead);
        ahead += ahead_step;
      });
    } else if (ahead) {
      add_all([&](Index) {
        FASTEXEC_UNROLL for (Index byte = 0; byte < width * step * Index{sizeof(S)}; byte += kCacheLine) {
          prefetch(ahead + byte);
        }
        ahead += ahead_step;
      });
    } else {
      add_all([](Index) {});
    }
    Quad<T> tile[Groups * Height][width / 4];
    FASTEXEC_UNROLL for (Index i = 0; i < Groups; ++i) {
      FASTEXEC_UNROLL for (Index j = 0; j < width; j += 4) {
        if constexpr (Height == 1) {
          tile[i][j / 4] = sums_of<T>(sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]);
        } else {
          const Vec<T> folded = fold_quads(sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]);
          FASTEXEC_UNROLL for (Index row = 0; row < Height; ++row) tile[i * Height + row][j / 4] =
              quad_of<T>(folded, row);
        }
      }
    }
    if (is_full && !spread && sweep.addend_column_stride) {
      T* out = sweep.out + column;
      const T* addend = sweep.addend;
      const Index out_stride = sweep.out_stride, addend_stride = sweep.addend_row_stride;
      FASTEXEC_UNROLL for (Index i = 0; i < Groups * Height; ++i, out += out_stride) {
        if (i > (Groups - 1) * Height && i >= rows) break;
        FASTEXEC_UNROLL for (Index j = 0; j < width; j += 4) {
          const Quad<T> sum = tile[i][j / 4];
          write(out + j, addend ? sum + read<Quad<T>>(addend + i * addend_stride + column + j) : sum);
        }
      }
    } else {
      T elements[Groups * Height][width];
      FASTEXEC_UNROLL for (Index i = 0; i < Groups * Height; ++i) {
        FASTEXEC_UNROLL for (Index j = 0; j < width; j += 4) write(&elements[i][j], tile[i][j / 4]);
      }
      store_elements(sweep, elements[0], width, std::min(rows, Groups * Height), column);
    }
  }
}

}  // namespace fastexec::products
