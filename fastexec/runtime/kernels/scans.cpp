// What depends on the order of a line's elements: running totals, and the position of an extreme.

#include <functional>
#include <limits>

#include "lines.h"

namespace fastexec {
namespace {

// One element after another, in the type that eager accumulates in, and so with its very bits.
template <typename T, typename Join, int kStart>
void scan(const Line<T>& line, T* const* operands) {
  T *out = operands[0], *x = operands[1];
  const Index end = line.body + line.tail;
  if (line.is_across) {
    Vec<T> total = splat<T>(kStart);
    for (Index at = 0; at < end; at += kLanes<T>) store(out + at, total = Join{}(total, load(x + at)));
  } else {
    Vec<T, sizeof(T)> total{kStart};  // unlike a plain integer, it may overflow
    for (Index at = 0; at < end; ++at) write(out + at, total = Join{}(total, read<decltype(total)>(x + at)));
  }
}

template <typename Join, int kStart>
std::unique_ptr<Kernel> prepare_scan(const Request& request) {
  if (request.operand_count != 2) return nullptr;
  const DType dtype = request.operands[0].dtype;
  if (dtype == DType::kInt64) return prepare_lines<int64_t>(request, "oi", scan<int64_t, Join, kStart>, 8);
  if (size_of(dtype) == 2) return prepare_lines<float>(request, "oi", scan<float, Join, kStart>, 8);
  return prepare_lines<double>(request, "oi", scan<double, Join, kStart>, 8);
}

// The first NaN, or else the first of the extremes.
template <typename T, bool kIsLargest>
void extreme(const Line<T>& line, T* const* operands) {
  using V = Vec<T>;
  const T* x = operands[2];
  const auto beats = [](auto value, auto best) {
    return ~(kIsLargest ? value <= best : value >= best) & (best == best);
  };
  const V first = line.statistic(x);
  V best = first, position{}, next{};
  if (!line.is_across) {
    FASTEXEC_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) next[lane] = lane;
  }
  const auto consider = [&, step = T(line.is_across ? 1 : kLanes<T>)](V value) {
    const auto wins = beats(value, best);
    best = wins ? value : best, position = wins ? next : position, next += step;
  };
  for (Index at = 0, body = line.body; at < body; at += kLanes<T>) consider(load(x + at));
  consider(first_lanes<T>(line.tail) ? line.last([=](auto load, auto) { return load(x); }) : first);
  const V top = line.joined(best, [=](auto a, auto b) { return beats(b, a) ? b : a; });
  position = (best == top) | (best != best) ? position : std::numeric_limits<T>::max();
  position = line.joined(position, [](auto a, auto b) { return a < b ? a : b; });
  if (line.is_given[0]) line.set_statistic(operands[0], line.is_across ? best : line.statistic(x + Index(position[0])));
  line.set_statistic(operands[1], position);
}

template <bool kIsLargest>
std::unique_ptr<Kernel> prepare_extreme(const Request& request) {
  if (request.operand_count < 2) return nullptr;
  const Layout& x = request.operands[request.operand_count - 1];
  if (x.dtype == DType::kInt64 || x.dtype == DType::kBool) {
    return prepare_lines<int64_t>(request, "Spi", extreme<int64_t, kIsLargest>, 4);
  }
  if (x.dtype == DType::kFloat64 || (x.rank && x.sizes[x.rank - 1] > 1 << 24)) {  // a float counts no further
    return prepare_lines<double>(request, "Spi", extreme<double, kIsLargest>, 4);
  }
  return prepare_lines<float>(request, "Spi", extreme<float, kIsLargest>, 4);
}

const Registration kKernels[] = {
    {"cumsum", prepare_scan<std::plus<>, 0>},
    {"cumprod", prepare_scan<std::multiplies<>, 1>},
    {"argmax", prepare_extreme<true>},
    {"argmin", prepare_extreme<false>},
};

}  // namespace
}  // namespace fastexec
