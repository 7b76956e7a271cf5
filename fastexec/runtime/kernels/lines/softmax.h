// Softmax and its relatives, on lines.

#pragma once

#include "arch/math.h"
#include "lines/lines.h"

namespace fastexec::lines {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// It may miss a NaN, which the sum of exponentials then has.
template <typename T>
FASTEXEC_INLINE Vec<T> peak_of(const Line<T>& line, const T* x) {
  return line.reduce(
      -kInfinity<T>, [=](auto load, auto) { return load(x); }, [](auto a, auto b) { return a > b ? a : b; });
}

// The sum of exp(x - shift). The terms before the last vector go to `terms`, if that is given.
template <typename T>
FASTEXEC_INLINE Vec<T> sum_of_exponentials(const Line<T>& line, const T* x, Vec<T> shift, T* terms, Vec<T>& last) {
  const auto is_inside = first_lanes<T>(line.tail);
  last = exp(is_inside ? line.last([=](auto load, auto) { return load(x); }) - shift : splat(-kInfinity<T>));
  Vec<T> sum = last;
  const Index block = 64 * line.step;  // a vocabulary is too long for one running sum
  for (Index start = 0; start < line.body; start += block) {
    Vec<T> partial{};
    for (Index at = start, end = std::min(start + block, line.body); at < end; at += line.step) {
      const Vec<T> term = exp(load(x + at) - shift);
      if (terms) store(terms + at, term);
      partial += term;
    }
    sum += partial;
  }
  return line.joined(sum, [](auto a, auto b) { return a + b; });
}

// With a parameter that is not zero, a line that is all -inf gives zeros.
struct Softmax {
  static constexpr char kRoles[] = "oi";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
    T *out = operands[0], *x = operands[1];
    Vec<T> peak = peak_of(line, x), last;
    if (line.parameter) peak = peak == -kInfinity<T> ? 0 : peak;
    const Vec<T> sum = sum_of_exponentials(line, x, peak, out, last), scale = sum == 0 ? 0 : 1 / sum;
    for (Index at = 0; at < line.body; at += line.step) store(out + at, load(out + at) * scale);
    line.last([=](auto, auto store) { store(out, last * scale); });
  }
};

struct LogSoftmax {
  static constexpr char kRoles[] = "oi";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
    T *out = operands[0], *x = operands[1];
    Vec<T> last;
    const Vec<T> peak = peak_of(line, x), log_sum = log(sum_of_exponentials<T>(line, x, peak, nullptr, last));
    line.each([=](auto load, auto store) { store(out, load(x) - peak - log_sum); });
  }
};

struct LogSumExp {
  static constexpr char kRoles[] = "si";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
    Vec<T> peak = peak_of(line, operands[1]), last;
    peak = magnitude_of(peak) == kInfinity<T> ? 0 : peak;
    line.set_statistic(operands[0], log(sum_of_exponentials<T>(line, operands[1], peak, nullptr, last)) + peak);
  }
};

struct SoftmaxBackward {
  static constexpr char kRoles[] = "oii";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
    T *out = operands[0], *grad = operands[1], *y = operands[2];
    const Vec<T> sum = line.sum([=](auto load, auto) { return load(grad) * load(y); });
    line.each([=](auto load, auto store) { store(out, (load(grad) - sum) * load(y)); });
  }
};

struct LogSoftmaxBackward {
  static constexpr char kRoles[] = "oii";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
    T *out = operands[0], *grad = operands[1], *y = operands[2];
    const Vec<T> sum = line.sum([=](auto load, auto) { return load(grad); });
    line.each([=](auto load, auto store) { store(out, load(grad) - exp(load(y)) * sum); });
  }
};

}  // namespace fastexec::lines
