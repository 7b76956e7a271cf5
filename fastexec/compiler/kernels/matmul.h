// mm, addmm, bmm and baddbmm, and the epilogue that they share with convolutions.

namespace fastexec {

struct Scales {
  float alpha, beta;
};

// out = activation(alpha * out + beta * bias), on a block that has just been written and is still in the cache.
template <Index M, Index N, typename Activation, typename Out, typename Bias, typename Scaling>
FASTEXEC_INLINE void finish(Block block, Out out, Bias bias, Scaling scales) {
  if constexpr (Out::row_stride == 1 && (Out::column_stride != 1 || M > N)) {
    finish<N, M, Activation>(block.transposed(), out.transposed(), bias.transposed(), scales);
  } else if constexpr (is_present<Activation> || is_present<Bias> || is_present<Scaling>) {
    const auto finish_vector = [&](Index row, Index column, Index count) FASTEXEC_INLINED {
      Vec values = load<Out::column_stride>(out.at(row, column), count);
      if constexpr (is_present<Scaling>) values = values * Vec(scales.alpha);
      if constexpr (is_present<Bias>) {
        Vec offsets = load<Bias::column_stride>(bias.at(row, column), count);
        if constexpr (is_present<Scaling>) offsets = offsets * Vec(scales.beta);
        values = values + offsets;
      }
      if constexpr (is_present<Activation>) values = Activation::apply(values);
      store<Out::column_stride>(out.at(row, column), values, count);
    };
    const Index remainder = (block.columns.end - block.columns.begin) % kLanes, end = block.columns.end - remainder;
    FASTEXEC_KEEP_LOOP
    for (Index row = block.rows.begin; row < block.rows.end; ++row) {
      FASTEXEC_KEEP_LOOP
      for (Index column = block.columns.begin; column < end; column += kLanes) finish_vector(row, column, kLanes);
      if (remainder > 0) finish_vector(row, end, remainder);
    }
  }
}

template <Index Batch, Index M, Index N, Index K, typename Activation, int Threads,
          typename Out, typename A, typename B, typename Bias, typename Scaling>
FASTEXEC_SHARED void matmul(Out out, A a, B b, Bias bias, Scaling scales) {
  share_out_tasks<Batch, Threads>([=](Index entry, auto part) FASTEXEC_INLINED {
    const Block block = multiply<M, N, K>(out(0, entry), a(0, entry), b(0, entry), part);
    finish<M, N, Activation>(block, out(0, entry), bias(0, entry), scales);
  });
}

}  // namespace fastexec
