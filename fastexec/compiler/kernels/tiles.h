// Three ways to compute a tile of a @ b in registers. `look_ahead(k)` is the caller's chance to prefetch.

namespace fastexec {

template <Index Rows, Index Columns>
FASTEXEC_INLINE void clear(Vec (&sums)[Rows][Columns]) {
  FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) {
    FASTEXEC_UNROLL for (Index j = 0; j < Columns; ++j) sums[i][j] = Vec(0.f);
  }
}

// Lanes run along K. It needs contiguous rows of a and columns of b, which is how a linear layer has them.
template <Index Rows, Index Columns, Index K, typename Out, typename A, typename B, typename LookAhead>
FASTEXEC_INLINE void dot_tile(Constant<Rows>, Constant<Columns>, Constant<K>, Out out, A a, B b, bool accumulate,
                              LookAhead look_ahead) {
  Vec sums[Rows][round_up(Columns, 4)];
  clear(sums);
  for_each_tile<K, kLanes>([&](Index k, auto count) FASTEXEC_INLINED {
    look_ahead(k);
    Vec left[Rows];
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) left[i] = in_register(load(a.at(i, k), count));
    FASTEXEC_UNROLL for (Index j = 0; j < Columns; ++j) {
      const Vec right = in_register(load(b.at(k, j), count));
      FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) sums[i][j] = at::vec::fmadd(left[i], right, sums[i][j]);
    }
  });
  FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) {
    FASTEXEC_UNROLL for (Index j = 0; j < Columns; j += 4) {
      store_sums<Out::column_stride>(out.at(i, j), &sums[i][j], least(4, Columns - j), accumulate);
    }
  }
}

#if FASTEXEC_X86

// Rows of a, rearranged so that each quad of a vector holds four steps along K of another row.
template <Index Rows, Index K>
struct QuadRows {
  static constexpr Index groups = ceil_div(Rows, kQuads);
  alignas(64) float data[ceil_div(K, 4)][groups][kLanes];

  template <typename A>
  FASTEXEC_INLINED explicit QuadRows(A a) {
    for_each_tile<K, 4>([&](Index k, auto count) FASTEXEC_INLINED {
      FASTEXEC_UNROLL for (Index group = 0; group < groups; ++group) {
        __m128 quads[kQuads];
        FASTEXEC_UNROLL for (Index quad = 0; quad < kQuads; ++quad) {
          const Index row = least(group * kQuads + quad, Rows - 1);
          quads[quad] = load_quad<A::column_stride>(a.at(row, k), count);
        }
        join_quads(quads).store(data[k / 4][group]);
      }
    });
  }
};

// Like dot_tile, but only four lanes are left to add up for each result: the better way when K is short.
template <Index Columns, Index Rows, Index K, typename Out, typename B, typename LookAhead>
FASTEXEC_INLINE void quad_tile(Constant<Columns>, Out out, const QuadRows<Rows, K>& a, B b, LookAhead look_ahead) {
  constexpr Index groups = QuadRows<Rows, K>::groups;
  Vec sums[groups][round_up(Columns, 4)];
  clear(sums);
  for_each_tile<K, 4>([&](Index k, auto count) FASTEXEC_INLINED {
    look_ahead(k);
    Vec left[groups];
    FASTEXEC_UNROLL for (Index i = 0; i < groups; ++i) left[i] = in_register(load(a.data[0][i] + k * groups * kQuads));
    FASTEXEC_UNROLL for (Index j = 0; j < Columns; ++j) {
      const Vec right = repeat_quad(load_quad<1>(b.at(k, j), count));
      FASTEXEC_UNROLL for (Index i = 0; i < groups; ++i) sums[i][j] = at::vec::fmadd(left[i], right, sums[i][j]);
    }
  });
  FASTEXEC_UNROLL for (Index i = 0; i < groups; ++i) {
    FASTEXEC_UNROLL for (Index j = 0; j < Columns; j += 4) {
      const Vec folded = fold_quads(&sums[i][j]);
      FASTEXEC_UNROLL for (Index quad = 0; quad < least(kQuads, Rows - i * kQuads); ++quad) {
        store_quad<Out::column_stride>(out.at(i * kQuads + quad, j), quad_of(folded, quad), least(4, Columns - j));
      }
    }
  }
}

#endif

// Lanes run along N. It takes any strides, and is fastest if the rows of b are contiguous.
template <Index K, bool Unrolled, Index Rows, Index Columns, typename Out, typename A, typename B, typename LookAhead>
FASTEXEC_INLINE void outer_tile(Constant<Rows>, Constant<Columns>, Out out, A a, B b, bool accumulate,
                                LookAhead look_ahead) {
  constexpr Index vectors = ceil_div(Columns, kLanes);
  const auto count = [](Index j) FASTEXEC_INLINED { return least(kLanes, Columns - j * kLanes); };
  Vec sums[Rows][vectors];
  clear(sums);
  const auto step = [&](Index k) FASTEXEC_INLINED {
    look_ahead(k);
    Vec right[vectors];
    FASTEXEC_UNROLL for (Index j = 0; j < vectors; ++j) {
      right[j] = in_register(load<B::column_stride>(b.at(k, j * kLanes), count(j)));
    }
    FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) {
      const Vec left(*a.at(i, k));
      FASTEXEC_UNROLL for (Index j = 0; j < vectors; ++j) sums[i][j] = at::vec::fmadd(left, right[j], sums[i][j]);
    }
  };
  // Unrolled, each load instruction follows one row of b, which is what hardware prefetchers can track.
  if constexpr (Unrolled) {
    FASTEXEC_UNROLL for (Index k = 0; k < K; ++k) step(k);
  } else {
    FASTEXEC_KEEP_LOOP for (Index k = 0; k < K; ++k) step(k);
  }
  FASTEXEC_UNROLL for (Index i = 0; i < Rows; ++i) {
    FASTEXEC_UNROLL for (Index j = 0; j < vectors; ++j) {
      float* const target = out.at(i, j * kLanes);
      if (accumulate) sums[i][j] = sums[i][j] + load<Out::column_stride>(target, count(j));
      store<Out::column_stride>(target, sums[i][j], count(j));
    }
  }
}

}  // namespace fastexec
