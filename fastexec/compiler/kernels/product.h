// out = a @ b, for an M x K and a K x N matrix, read where they lie.

namespace fastexec {

// The part of `out` that a Share covers.
struct Block {
  Range rows, columns;

  Block transposed() const { return {columns, rows}; }
};

// Threads divide the columns, so that each reads its own part of b, unless `out` is tall.
template <Index M, Index N, Index TileRows, Index TileColumns, typename Part>
FASTEXEC_INLINE Block block_of(Part part) {
  if constexpr (M > N) return {part.of(M, TileRows), {0, N}};
  else return {{0, M}, part.of(N, TileColumns)};
}

// Dot products, with lanes along K: for rows of a and columns of b that are contiguous, as in a linear layer.
template <Index Rows, Index Columns, Index K, typename Out, typename A, typename B>
FASTEXEC_INLINE void dot_tile(Out out, A a, B b) {
  Vec sums[Rows][4];
  FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i)
    FASTEXEC_UNROLL for (Index j = 0; j < 4; ++j) sums[i][j] = Vec(0.f);
  for_each_tile<K, kLanes>([&](Index k, auto count) FASTEXEC_INLINED {
    Vec left[Rows];
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) left[i] = load(a.at(i, k), count);
    FASTEXEC_UNROLL for (Index j = 0; j < Columns; ++j) {
      const Vec right = load(b.at(k, j), count);
      FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) sums[i][j] = at::vec::fmadd(left[i], right, sums[i][j]);
    }
  });
  FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) store_sums<Columns, Out::column_stride>(out.at(i, 0), sums[i]);
}

template <Index M, Index N, Index K, typename Out, typename A, typename B, typename Part>
FASTEXEC_INLINE Block multiply_by_dots(Out out, A a, B b, Part part) {
  constexpr Index tile_rows = even_tile(M, (kRegisters - 1) / 5);
  const Block block = block_of<M, N, tile_rows, 4>(part);
  for_each_tile<N, 4>(block.columns, [&](Index column, auto columns) FASTEXEC_INLINED {
    for_each_tile<M, tile_rows>(block.rows, [&](Index row, auto rows) FASTEXEC_INLINED {
      dot_tile<decltype(rows)::value, decltype(columns)::value, K>(
          out.from(row, column), a.from(row, 0), b.from(0, column));
    });
  });
  return block;
}

// Rows of b scaled by elements of a, with lanes along N: for any strides, and fastest if b's rows are contiguous.
template <Index Rows, Index Columns, Index K, typename Out, typename A, typename B>
FASTEXEC_INLINE void outer_tile(Out out, A a, B b) {
  constexpr Index vectors = ceil_div(Columns, kLanes);
  const auto count = [](Index j) { return least(kLanes, Columns - j * kLanes); };
  Vec sums[Rows][vectors];
  FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i)
    FASTEXEC_UNROLL for (Index j = 0; j < vectors; ++j) sums[i][j] = Vec(0.f);
  FASTEXEC_KEEP_LOOP
  for (Index k = 0; k < K; ++k) {
    Vec right[vectors];
    FASTEXEC_UNROLL for (Index j = 0; j < vectors; ++j) right[j] = load<B::column_stride>(b.at(k, j * kLanes), count(j));
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) {
      const Vec left(*a.at(i, k));
      FASTEXEC_UNROLL for (Index j = 0; j < vectors; ++j) sums[i][j] = at::vec::fmadd(left, right[j], sums[i][j]);
    }
  }
  FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i)
    FASTEXEC_UNROLL for (Index j = 0; j < vectors; ++j) store<Out::column_stride>(out.at(i, j * kLanes), sums[i][j], count(j));
}

template <Index M, Index N, Index K, typename Out, typename A, typename B, typename Part>
FASTEXEC_INLINE Block multiply_by_outer_products(Out out, A a, B b, Part part) {
  constexpr Index tile_rows = even_tile(M, 6), tile_columns = kRegisters / 8 * kLanes;
  const Block block = block_of<M, N, tile_rows, tile_columns>(part);
  for_each_tile<N, tile_columns>(block.columns, [&](Index column, auto columns) FASTEXEC_INLINED {
    for_each_tile<M, tile_rows>(block.rows, [&](Index row, auto rows) FASTEXEC_INLINED {
      outer_tile<decltype(rows)::value, decltype(columns)::value, K>(
          out.from(row, column), a.from(row, 0), b.from(0, column));
    });
  });
  return block;
}

// Rough counts of instructions, by which a method is chosen.
constexpr Index cost_of_dots(Index m, Index n, Index k) { return m * n * (ceil_div(k, kLanes) + 3); }

constexpr Index cost_of_outer_products(Index m, Index n, Index k, Index b_stride, Index out_stride) {
  const Index gathers = b_stride == 1 ? 0 : 2 * n * k * ceil_div(m, 6), scatters = out_stride == 1 ? 0 : 2 * m * n;
  return m * ceil_div(n, kLanes) * (k + 1) + gathers + scatters;
}

// Computes this part of the product, and says which block of `out` that was.
template <Index M, Index N, Index K, typename Out, typename A, typename B, typename Part = Whole>
FASTEXEC_INLINE Block multiply(Out out, A a, B b, Part part = {}) {
  constexpr Index by_rows = cost_of_outer_products(M, N, K, B::column_stride, Out::column_stride);
  constexpr Index by_columns = cost_of_outer_products(N, M, K, A::row_stride, Out::row_stride);
  constexpr bool by_dots =
      A::column_stride == 1 && B::row_stride == 1 && cost_of_dots(M, N, K) < least(by_rows, by_columns);
  if constexpr (by_dots ? M > N : by_columns < by_rows) {
    return multiply<N, M, K>(out.transposed(), b.transposed(), a.transposed(), part).transposed();
  } else if constexpr (by_dots) {
    return multiply_by_dots<M, N, K>(out, a, b, part);
  } else {
    return multiply_by_outer_products<M, N, K>(out, a, b, part);
  }
}

}  // namespace fastexec
