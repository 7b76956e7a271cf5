// The first few elements of each line, in order, by insertion. Operands: values, positions, input.
//
// The ints say whether the largest come first, and whether ties keep their order, as in sort. topk's order of ties is
// an accident of its algorithm, so those are left to ATen, as NaN is.

#include <cstring>

#include "common/nest.h"

namespace fastexec {
namespace {

constexpr Index kMostRanks = 64, kMostRanksOfMany = 16;  // insertion takes quadratic time

template <typename T>
struct Ranking : Kernel {
  Nest<3> lines;
  Index steps[3], length, ranks;
  bool is_descending, is_stable;

  template <bool kIsDescending>
  bool rank(char* values, char* positions, const char* in) const {
    const auto precedes = [](T first, T second) { return kIsDescending ? first > second : first < second; };
    T best[kMostRanks + 1];
    Index places[kMostRanks + 1], held = 0;
    const Index room = std::min(ranks + 1, length);  // one more, which may tie with the last
    for (Index at = 0; at < length; ++at) {
      T value;
      std::memcpy(&value, in + at * steps[2], sizeof value);
      if (value != value) return false;
      if (held == room && !precedes(value, best[held - 1])) continue;
      Index to = held < room ? held++ : held - 1;
      for (; to && precedes(value, best[to - 1]); --to) best[to] = best[to - 1], places[to] = places[to - 1];
      best[to] = value, places[to] = at;
    }
    if (!is_stable && std::adjacent_find(best, best + held) != best + held) return false;
    for (Index at = 0; at < ranks; ++at) {
      std::memcpy(values + at * steps[0], best + at, sizeof(T));
      std::memcpy(positions + at * steps[1], places + at, sizeof(Index));
    }
    return true;
  }

  bool run(char* const* data, char*) const noexcept override {
    bool is_done = true;
    lines.runs(0, lines.count, [&](const auto& offsets, Index count) {
      for (Index at = 0; at < count && is_done; ++at) {
        const auto line = [&](int k) { return data[k] + offsets[k] + at * lines.axes[0].strides[k]; };
        is_done = is_descending ? rank<true>(line(0), line(1), line(2)) : rank<false>(line(0), line(1), line(2));
      }
    });
    return is_done;
  }
};

std::unique_ptr<Kernel> prepare(const Request& request) {
  if (request.operand_count != 3 || request.int_count != 2) return nullptr;
  const Layout &values = request.operands[0], &positions = request.operands[1], &in = request.operands[2];
  const int last = in.rank - 1;
  if (last < 0 || values.rank != in.rank || !std::equal(in.sizes, in.sizes + last, values.sizes)) return nullptr;
  if (values.dtype != in.dtype || positions.dtype != DType::kInt64 || !same_sizes(values, positions)) return nullptr;
  if (values.sizes[last] > std::min(kMostRanks, in.sizes[last])) return nullptr;
  if (request.has_rival && values.sizes[last] > kMostRanksOfMany && in.numel() > 128) return nullptr;
  if (request.has_rival && request.threads > 1 && in.numel() >= kWorkForThreads && in.numel() > in.sizes[last])
    return nullptr;
  const auto make = [&]<typename T>(T) -> std::unique_ptr<Kernel> {
    auto kernel = std::make_unique<Ranking<T>>();
    for (int dim = last - 1; dim >= 0; --dim) {
      kernel->lines.add(in.sizes[dim], {byte_stride(values, dim), byte_stride(positions, dim), byte_stride(in, dim)});
    }
    kernel->lines.join();
    for (int k = 0; k < 3; ++k) kernel->steps[k] = byte_stride(request.operands[k], last);
    kernel->length = in.sizes[last], kernel->ranks = values.sizes[last], kernel->work = 20 * in.numel();
    kernel->is_descending = request.ints[0], kernel->is_stable = request.ints[1] || !request.has_rival;
    return kernel;
  };
  if (in.dtype == DType::kFloat32) return make(float{});
  return in.dtype == DType::kFloat64 ? make(double{}) : in.dtype == DType::kInt64 ? make(int64_t{}) : nullptr;
}

const Registration kRanking("rank", prepare);

}  // namespace
}  // namespace fastexec
