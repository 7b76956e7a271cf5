// What depends on the order of a line's elements: running totals, and the position of an extreme.

#pragma once

#include <limits>

#include "lines/lines.h"

namespace fastexec::lines {

// One element after another, in the type that eager accumulates in, and so with its very bits.
template <bool kMultiplies>
struct Scan {
  static constexpr char kRoles[] = "oi";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
    using Number = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;  // which may overflow
    const auto scan = [=]<typename V>(V total, Index step) {
      for (Index at = 0; at < line.length * step; at += step) {
        const V term = read<V>(operands[1] + at);
        write(operands[0] + at, total = kMultiplies ? total * term : total + term);
      }
    };
    line.is_across ? scan(splat<Number>(kMultiplies), line.step) : scan(Number{kMultiplies}, 1);
  }
};

template <typename Function>
std::unique_ptr<Kernel> prepare_scan(const Request& request) {
  if (request.operand_count != 2) return nullptr;
  const DType dtype = request.operands[0].dtype;
  if (dtype == DType::kInt64) return prepare_lines<Function, int64_t>(request);
  return size_of(dtype) == 2 ? prepare_lines<Function, float>(request) : prepare_lines<Function, double>(request);
}

// The first NaN, or else the first of the extremes.
template <bool kIsLargest>
struct Extreme {
  static constexpr char kRoles[] = "Spi";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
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
    for (Index at = 0; at < line.body; at += line.step) consider(load(x + at));
    consider(first_lanes<T>(line.tail) ? line.last([=](auto load, auto) { return load(x); }) : first);
    const V top = line.joined(best, [=](auto a, auto b) { return beats(b, a) ? b : a; });
    position = ((best == top) | (best != best)) ? position : std::numeric_limits<T>::max();
    position = line.joined(position, [](auto a, auto b) { return a < b ? a : b; });
    if (operands[0]) line.set_statistic(operands[0], line.is_across ? best : line.statistic(x + Index(position[0])));
    line.set_statistic(operands[1], position);
  }
};

template <typename Function>
std::unique_ptr<Kernel> prepare_extreme(const Request& request) {
  if (request.operand_count < 2) return nullptr;
  const Layout& x = request.operands[request.operand_count - 1];
  if (x.dtype == DType::kInt64 || x.dtype == DType::kBool) return prepare_lines<Function, int64_t>(request);
  const bool is_long = x.rank && x.sizes[x.rank - 1] > 1 << 24;  // a float counts no further
  return x.dtype == DType::kFloat64 || is_long ? prepare_lines<Function, double>(request)
                                               : prepare_lines<Function, float>(request);
}

}  // namespace fastexec::lines
