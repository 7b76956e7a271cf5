// out = a @ b, for an M x K and a K x N matrix. b, usually a weight, is read where it lies.

namespace fastexec {

// A b of this many floats is unlikely to be in the core's own caches, so it is prefetched.
constexpr Index kStreamedSize = 65536;
// Floats of a that can stay in L1 while b flows through it.
constexpr Index kResidentSize = 6144;

// The part of `out` that a Share covers.
struct Block {
  Range rows, columns;

  Block transposed() const { return {columns, rows}; }
};

// Threads divide the columns, so that each reads its own part of b, unless `out` is tall.
template <Index M, Index N, typename Method, typename Part>
FASTEXEC_INLINE Block block_of(Part part) {
  if constexpr (M > N) return {part.of(M, Method::tile_rows), {0, N}};
  else return {{0, M}, part.of(N, Method::tile_columns)};
}

template <Index M, Index N, Index K>
struct ByDots {
  static constexpr Index tile_rows = even_tile(M, (kRegisters - 1) / 5), tile_columns = 4;

  template <typename Out, typename A, typename B, typename Part>
  FASTEXEC_SHARED void run(Out out, A a, B b, Part part) {
    // A long K is taken in bands, so that the part of a in use stays in L1.
    constexpr Index band = round_up(even_tile(K, most(256, kResidentSize / M)), kCacheLine);
    // The tiles of a column take turns to prefetch 16 KB on, so that memory is busy during all of them.
    constexpr Index turn = ceil_div(tile_columns, ceil_div(M, tile_rows));
    constexpr Index lead = round_up(ceil_div(4096, band), tile_columns);
    constexpr bool has_gaps = B::column_stride > band;
    const Block block = block_of<M, N, ByDots>(part);
    for_each_tile<K, band>([&](Index first, auto depth) FASTEXEC_INLINED {
      for_each_tile<N, tile_columns>(block.columns, [&](Index column, auto columns) FASTEXEC_INLINED {
        for_each_tile<M, tile_rows>(block.rows, [&](Index row, auto rows) FASTEXEC_INLINED {
          const B later = b.from(first, column + lead + least(row / tile_rows * turn, tile_columns - turn));
          const auto look_ahead = [&](Index k) FASTEXEC_INLINED {
            if constexpr (N * K >= kStreamedSize) {
              FASTEXEC_UNROLL for (Index j = 0; j < turn; ++j) {
                __builtin_prefetch(has_gaps ? later.at(k, j) : later.data + k * turn + j * kLanes);
              }
            }
          };
          dot_tile(rows, columns, depth, out.from(row, column), a.from(row, first), b.from(first, column),
                   band < K && first > 0, look_ahead);
        });
      });
    });
  }
};

template <Index M, Index N, Index K>
struct ByQuads {
  static constexpr Index groups = even_tile(ceil_div(M, kQuads), 3), tile_rows = groups * kQuads;
  static constexpr Index tile_columns = groups * 9 < kRegisters ? 8 : 4;
  // The rearranged rows are on the stack, where they may take 36 KB.
  static constexpr bool possible = FASTEXEC_X86 && K > 0 && tile_rows * round_up(K, 4) <= 9216;

#if FASTEXEC_X86
  template <typename Out, typename A, typename B, typename Part>
  FASTEXEC_SHARED void run(Out out, A a, B b, Part part) {
    constexpr Index lead = round_up(ceil_div(4096, K), tile_columns);
    const Block block = block_of<M, N, ByQuads>(part);
    for_each_tile<M, tile_rows>(block.rows, [&](Index row, auto rows) FASTEXEC_INLINED {
      const QuadRows<decltype(rows)::value, K> left(a.from(row, 0));
      for_each_tile<N, tile_columns>(block.columns, [&](Index column, auto columns) FASTEXEC_INLINED {
        const auto look_ahead = [&](Index k) FASTEXEC_INLINED {
          if constexpr (N * K >= kStreamedSize && B::column_stride == K) {
            FASTEXEC_UNROLL for (Index line = 0; line < tile_columns * 4; line += kCacheLine) {
              __builtin_prefetch(b.at(0, column + lead) + k * tile_columns + line);
            }
          }
        };
        quad_tile(columns, out.from(row, column), left, b.from(0, column), look_ahead);
      });
    });
  }
#endif
};

template <Index M, Index N, Index K>
struct ByOuterProducts {
  static constexpr Index tile_rows = even_tile(M, 6), tile_columns = kRegisters / 8 * kLanes;

  template <typename Out, typename A, typename B, typename Part>
  FASTEXEC_SHARED void run(Out out, A a, B b, Part part) {
    constexpr Index streams = M <= 4 ? 4 : 8;
    constexpr bool streamed = N * K >= kStreamedSize && B::column_stride == 1;
    const Block block = block_of<M, N, ByOuterProducts>(part);
    if constexpr (streamed && Out::column_stride == 1 && M <= 32 && N > tile_columns && K >= streams) {
      // Walking down the columns of a wide b would touch a new page at each step. So b is cut into a few slabs,
      // each read in the order of memory, and every pass over `out` adds one row from each.
      constexpr Index slab = K / streams, rest = K % streams;
      FASTEXEC_KEEP_LOOP
      for (Index k = 0; k < slab; ++k) {
        pass<streams, 2048 / streams>(block, out, a.from(0, k).template every<1, slab>(),
                                      b.from(k, 0).template every<slab, 1>(), k > 0, B::row_stride);
      }
      if constexpr (rest > 0) pass<rest, 0>(block, out, a.from(0, K - rest), b.from(K - rest, 0), true, 0);
    } else {
      pass<K, streamed && N <= tile_columns ? 2048 : 0>(block, out, a, b, false, B::row_stride);
    }
  }

  // Prefetches `Lead` floats on in the block's columns of b, going over into the rows that follow.
  template <Index Depth, Index Lead, typename Out, typename A, typename B>
  FASTEXEC_INLINE void pass(Block block, Out out, A a, B b, bool accumulate, Index next_row) {
    constexpr Index lines = ceil_div(least(N, tile_columns), kCacheLine), turn = ceil_div(lines, ceil_div(M, tile_rows));
    const Index width = most(1, block.columns.end - block.columns.begin);
    const Index rows_ahead = Lead / width, columns_ahead = Lead % width;
    for_each_tile<N, tile_columns>(block.columns, [&](Index column, auto columns) FASTEXEC_INLINED {
      const bool wraps = column + columns_ahead >= block.columns.end;
      const Index ahead = rows_ahead * next_row + columns_ahead + (wraps ? next_row - width : 0);
      for_each_tile<M, tile_rows>(block.rows, [&](Index row, auto rows) FASTEXEC_INLINED {
        const B later{b.at(0, column) + ahead + least(row / tile_rows * turn, lines - turn) * kCacheLine};
        const auto look_ahead = [&](Index k) FASTEXEC_INLINED {
          if constexpr (Lead > 0) {
            FASTEXEC_UNROLL for (Index line = 0; line < turn; ++line) __builtin_prefetch(later.at(k, line * kCacheLine));
          }
        };
        outer_tile<Depth, (Depth < K)>(rows, columns, out.from(row, column), a.from(row, 0), b.from(0, column),
                                       accumulate, look_ahead);
      });
    });
  }
};

// Estimates, in units of one vector FMA, by which a method is chosen.
template <Index M, Index N, Index K, typename Out, typename A, typename B>
struct Costs {
  static constexpr Index impossible = std::numeric_limits<Index>::max();
  static constexpr Index scatters = Out::column_stride == 1 ? 0 : M * N;
  static constexpr Index gathers = B::column_stride == 1 ? 0 : 2 * N * K * ceil_div(M, 6);
  // Dot products keep a in the cache, so the larger operand should be b.
  static constexpr Index rereads = M > N && M * K > kResidentSize ? 2 * M * N : 0;
  static constexpr Index rearranging = ceil_div(M, kQuads) * K * (A::column_stride == 1 ? 1 : kQuads);

  static constexpr Index dots = A::column_stride == 1 && B::row_stride == 1 && K > 0
                                    ? M * ceil_div(N, 4) * (4 * ceil_div(K, kLanes) + 7) + rereads + scatters
                                    : impossible;
  static constexpr Index quads = B::row_stride == 1 && ByQuads<M, N, K>::possible
                                     ? ceil_div(M, kQuads) * ceil_div(N, 4) * (round_up(K, 4) + 8) + rearranging + scatters
                                     : impossible;
  static constexpr Index outer_products = M * ceil_div(N, kLanes) * (K + 1) + gathers + 2 * scatters;
  static constexpr Index best = least(least(dots, quads), outer_products);
};

// Computes this part of the product, or of its transpose if that is cheaper. Says which block of `out` it was.
template <Index M, Index N, Index K, typename Out, typename A, typename B, typename Part = Whole>
FASTEXEC_INLINE Block multiply(Out out, A a, B b, Part part = {}) {
  using Cost = Costs<M, N, K, Out, A, B>;
  using Flipped = Costs<N, M, K, decltype(out.transposed()), decltype(b.transposed()), decltype(a.transposed())>;
  if constexpr (Flipped::best < Cost::best) {
    return multiply<N, M, K>(out.transposed(), b.transposed(), a.transposed(), part).transposed();
  } else {
    using AlongK = std::conditional_t<Cost::best == Cost::dots, ByDots<M, N, K>, ByQuads<M, N, K>>;
    using Method = std::conditional_t<Cost::best == Cost::outer_products, ByOuterProducts<M, N, K>, AlongK>;
    Method::run(out, a, b, part);
    return block_of<M, N, Method>(part);
  }
}

}  // namespace fastexec
