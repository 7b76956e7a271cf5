// out = a @ b, for an M x K and a K x N matrix. b, usually a weight, is read where it lies.

namespace fastexec {

// A b of this many floats is unlikely to be in the core's own caches, so it is prefetched.
constexpr Index kStreamedSize = 65536;
// Floats of a that can stay in L1 while b flows through it.
constexpr Index kResidentSize = 6144;
// Floats that a method may keep on the stack, or count on L1 to hold.
constexpr Index kScratchSize = 8192;

// Into L2 only: L1 can wait for few lines at a time, and the loads of a need those slots.
FASTEXEC_INLINE void prefetch(const float* address) { __builtin_prefetch(address, 0, 2); }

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

// Calls visit(block) on panels of up to `Rows` rows, so that a tall a or `out` passes through the cache once.
template <Index M, Index Rows, typename Visit>
FASTEXEC_INLINE void for_each_panel(Block block, Visit visit) {
  if constexpr (M <= Rows) {
    visit(block);
  } else {
    FASTEXEC_KEEP_LOOP
    for (Index row = block.rows.begin; row < block.rows.end; row += Rows) {
      visit(Block{{row, least(row + Rows, block.rows.end)}, block.columns});
    }
  }
}

template <Index M, Index N, Index K>
struct ByDots {
  static constexpr Index tile_rows = even_tile(M, (kRegisters - 1) / 5), tile_columns = 4;
  static constexpr Index panel_rows = least(M, round_up(even_tile(M, 64), tile_rows));

  template <typename Out, typename A, typename B, typename Part>
  FASTEXEC_SHARED void run(Out out, A a, B b, Part part) {
    for_each_panel<M, panel_rows>(block_of<M, N, ByDots>(part),
                                  [&](Block block) FASTEXEC_INLINED { panel(block, out, a, b); });
  }

  template <typename Out, typename A, typename B>
  FASTEXEC_INLINE void panel(Block block, Out out, A a, B b) {
    // A long K is taken in bands, so that the part of a in use stays in L1.
    constexpr Index band = round_up(even_tile(K, most(384, kResidentSize / panel_rows)), kCacheLine);
    // The tiles of a column take turns to prefetch up to 16 KB on, so that memory is busy during all of them.
    constexpr Index turn = ceil_div(tile_columns, ceil_div(panel_rows, tile_rows));
    constexpr Index room = least(4096, kScratchSize - panel_rows * band);
    constexpr Index lead = round_up(most(2 * tile_columns, room / band), tile_columns);
    constexpr bool has_gaps = B::column_stride > band;
    for_each_tile<K, band>([&](Index first, auto depth) FASTEXEC_INLINED {
      for_each_tile<N, tile_columns>(block.columns, [&](Index column, auto columns) FASTEXEC_INLINED {
        for_each_tile<M, tile_rows>(block.rows, [&](Index row, auto rows) FASTEXEC_INLINED {
          const Index tile = (row - block.rows.begin) / tile_rows;
          const B later = b.from(first, column + lead + least(tile * turn, tile_columns - turn));
          const auto look_ahead = [&](Index k) FASTEXEC_INLINED {
            if constexpr (N * K >= kStreamedSize) {
              FASTEXEC_UNROLL for (Index j = 0; j < turn; ++j) {
                prefetch(has_gaps ? later.at(k, j) : later.data + k * turn + j * kLanes);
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
  static constexpr bool possible = FASTEXEC_X86 && K > 0 && tile_rows * round_up(K, 4) <= kScratchSize;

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
              prefetch(b.at(0, column + lead) + k * tile_columns + line);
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
  static constexpr Index slabs = M <= 4 ? 4 : 8, lead = 2048;

  template <typename Out, typename A, typename B, typename Part>
  FASTEXEC_SHARED void run(Out out, A a, B b, Part part) {
    constexpr bool streamed = N * K >= kStreamedSize && B::column_stride == 1, wide = N >= 256;
    const Block block = block_of<M, N, ByOuterProducts>(part);
    if constexpr (streamed && M <= 32 && wide && K >= 2 * slabs) {
      if constexpr (std::is_same_v<Part, Whole> && Out::column_stride == 1 && M <= 16) in_slabs(block, out, a, b);
      else in_private_slabs(block, out, a, b);
    } else {
      // With a short K the stores to `out` cost the most, and they are fastest along its rows.
      for_each_panel<M, tile_rows * (K <= 16 ? 1 : 16)>(block, [&](Block panel) FASTEXEC_INLINED {
        constexpr Index own_lead = streamed && !wide ? round_up(lead, N) : 0;
        pass<K, own_lead, B::row_stride>(panel, out.from(0, panel.columns.begin), a, b, false);
      });
    }
  }

  // Walking down the columns of a wide b would touch a new page at each step. So its rows are cut into a few slabs,
  // each read in the order of memory, and every pass adds one row from each to `sums`.
  template <typename Sums, typename A, typename B>
  FASTEXEC_INLINE void in_slabs(Block block, Sums sums, A a, B b) {
    constexpr Index slab = K / slabs, rest = K % slabs;
    FASTEXEC_KEEP_LOOP
    for (Index k = 0; k < slab; ++k) {
      // Left in a, these are often a power of two apart, and evict each other from the cache.
      float factors[M][slabs];
      FASTEXEC_KEEP_LOOP
      for (Index row = 0; row < M; ++row) copy<1, slab * A::column_stride>(factors[row], a.at(row, k), slabs);
      const Matrix<const float, slab * B::row_stride, 1> rows{b.at(k, 0)};
      pass<slabs, lead / slabs, B::row_stride>(block, sums, Matrix<float, slabs, 1>{factors[0]}, rows, k > 0);
    }
    if constexpr (rest > 0) pass<rest, 0, 0>(block, sums, a.from(0, K - rest), b.from(K - rest, 0), true);
  }

  // Sums on the stack. In `out`, many rows would overflow L1, and threads would take the cache lines near their
  // borders from each other on every pass.
  template <typename Out, typename A, typename B>
  FASTEXEC_INLINE void in_private_slabs(Block block, Out out, A a, B b) {
    constexpr Index width = even_tile(ceil_div(N, tile_columns), kScratchSize / M / tile_columns) * tile_columns;
    alignas(64) float buffer[M * width];
    const Matrix<float, width, 1> sums{buffer};
    FASTEXEC_KEEP_LOOP
    for (Index first = block.columns.begin; first < block.columns.end; first += width) {
      const Block strip{block.rows, {first, least(first + width, block.columns.end)}};
      in_slabs(strip, sums, a, b);
      for (Index row = strip.rows.begin; row < strip.rows.end; ++row) {
        copy<Out::column_stride, 1>(out.at(row, first), sums.at(row, 0), strip.columns.end - first);
      }
    }
  }

  // `out` starts at the block's first column. Prefetching runs `Lead` floats ahead within the block's columns of b,
  // and from their end goes on to the row that lies `NextRow` floats further.
  template <Index Depth, Index Lead, Index NextRow, typename Out, typename A, typename B>
  FASTEXEC_INLINE void pass(Block block, Out out, A a, B b, bool accumulate) {
    constexpr Index lines = ceil_div(least(N, tile_columns), kCacheLine);
    constexpr Index turn = ceil_div(lines, ceil_div(M, tile_rows));
    const Index width = most(1, block.columns.end - block.columns.begin);
    const Index rows_ahead = Lead / width, columns_ahead = Lead % width;
    for_each_tile<N, tile_columns>(block.columns, [&](Index column, auto columns) FASTEXEC_INLINED {
      const bool wraps = column + columns_ahead >= block.columns.end;
      const Index ahead = rows_ahead * NextRow + columns_ahead + (wraps ? NextRow - width : 0);
      for_each_tile<M, tile_rows>(block.rows, [&](Index row, auto rows) FASTEXEC_INLINED {
        const B later{b.at(0, column) + ahead + least(row / tile_rows * turn, lines - turn) * kCacheLine};
        const auto look_ahead = [&](Index k) FASTEXEC_INLINED {
          if constexpr (Lead > 0) {
            FASTEXEC_UNROLL for (Index i = 0; i < turn; ++i) prefetch(later.at(k, i * kCacheLine));
          }
        };
        outer_tile<Depth, (Depth < K)>(rows, columns, out.from(row, column - block.columns.begin), a.from(row, 0),
                                       b.from(0, column), accumulate, look_ahead);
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

  static constexpr Index dots =
      A::column_stride == 1 && B::row_stride == 1 && K > 0
          ? M * ceil_div(N, 4) * (4 * ceil_div(K, kLanes) + 7) + rereads + scatters
          : impossible;
  static constexpr Index quads =
      B::row_stride == 1 && ByQuads<M, N, K>::possible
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
