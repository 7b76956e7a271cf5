// Scaled dot-product attention. A block of queries has all its scores on the stack, so one softmax suffices.

namespace fastexec {

// Turns the scores of one query into weights, and returns their largest value and the sum that normalised them.
template <Index Keys, bool Causal, typename Mask>
FASTEXEC_INLINE std::pair<float, float> softmax(float* scores, Mask mask, Index position, float scale) {
  const Vec lane = Vec::arange(0.f, 1.f), hidden(-kInfinity);
  Vec peaks = hidden;
  for_each_tile<Keys, kLanes>([&](Index key, auto count) FASTEXEC_INLINED {
    Vec values = load(scores + key, count) * Vec(scale);
    if constexpr (Causal) values = Vec::blendv(values, hidden, lane > Vec(static_cast<float>(position - key)));
    if constexpr (is_present<Mask>) values = values + load<Mask::column_stride>(mask.at(position, key), count);
    values = Vec::set(hidden, values, count);
    store(scores + key, values);
    peaks = larger(peaks, values);
  });
  // A NaN score may get lost here, but it still reaches the total.
  float peak = reduce_lanes(peaks, [](auto a, auto b) { return larger(a, b); });
  // A query that sees no key gives zeros, as in eager.
  if (peak == -kInfinity) peak = 0.f;
  Vec totals(0.f);
  FASTEXEC_KEEP_LOOP
  for (Index key = 0; key < Keys; key += kLanes) {
    const Vec weights = exp(load(scores + key) - Vec(peak));
    store(scores + key, weights);
    totals = totals + weights;
  }
  float total = sum_of_lanes(totals);
  if (total == 0.f) total = 1.f;
  const Vec inverse(1.f / total);
  FASTEXEC_KEEP_LOOP
  for (Index key = 0; key < Keys; key += kLanes) store(scores + key, load(scores + key) * inverse);
  return {peak, total};
}

// `Group` query heads share each head of keys and values. `Queries` are taken `QueryBlock` at a time.
template <Index Batch, Index Heads, Index Group, Index Queries, Index QueryBlock, Index Keys, Index Width,
          bool Causal, int Threads, typename Out, typename LogSumExp, typename Query, typename Key, typename Value,
          typename Mask>
FASTEXEC_SHARED void attention(Out out, LogSumExp logsumexp, Query query, Key key, Value value, Mask mask,
                               float scale) {
  share_out<Threads>([=](auto part) FASTEXEC_INLINED {
    constexpr Index padded_keys = round_up(Keys, kLanes), blocks = ceil_div(Queries, QueryBlock);
    alignas(64) float buffer[QueryBlock * padded_keys];
    const Matrix<float, padded_keys, 1> scores{buffer};
    const Range tasks = part.of(Batch * Heads * blocks);
    FASTEXEC_KEEP_LOOP
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index entry = task / (Heads * blocks), head = task / blocks % Heads, start = task % blocks * QueryBlock;
      const Range queries{start, least(start + QueryBlock, Queries)};
      for_each_tile<Queries, QueryBlock>(queries, [&](Index first, auto count) FASTEXEC_INLINED {
        constexpr Index rows = decltype(count)::value;
        multiply<rows, Keys, Width>(scores, query(entry, head).from(first, 0), key(entry, head / Group).transposed());
        FASTEXEC_KEEP_LOOP
        for (Index row = 0; row < rows; ++row) {
          [[maybe_unused]] const auto [peak, total] =
              softmax<Keys, Causal>(scores.at(row, 0), mask(entry, head), first + row, scale);
          if constexpr (is_present<LogSumExp>) *logsumexp(entry, head).at(first + row, 0) = peak + std::log(total);
        }
        multiply<rows, Width, Keys>(out(entry, head).from(first, 0), scores, value(entry, head / Group));
      });
    }
  });
}

}  // namespace fastexec
