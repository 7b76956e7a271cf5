// Layer norm and variances, on lines. Both subtract the mean before they square.

#pragma once

#include <cmath>

#include "lines/lines.h"

namespace fastexec::lines {

template <typename T>
FASTEXEC_INLINE Vec<T> root_of(const Line<T>& line, Vec<T> value) {
  if (!line.is_across) return splat(std::sqrt(value[0]));
  for (int lane = 0; lane < kLanes<T>; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
}

template <typename T>
struct Moments {
  Vec<T> mean, squares;  // the sum of squared deviations

  FASTEXEC_INLINE Moments(const Line<T>& line, const T* x) {
    // Measured from the first element, a constant line has exactly its mean, and a large offset costs no digits.
    const Vec<T> first = line.statistic(x), origin = first - first == 0 ? first : 0;
    const Vec<T> center = origin + line.sum([=](auto load, auto) { return load(x) - origin; }) / T(line.length);
    mean = center;
    squares = line.sum([=](auto load, auto) { return (load(x) - center) * (load(x) - center); });
  }
};

// The parameter is epsilon.
struct LayerNorm {
  enum { kOut, kMean, kScale, kX, kWeight, kBias };
  static constexpr char kRoles[] = "ossiII";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
    T *out = operands[kOut], *x = operands[kX];
    const T *weight = operands[kWeight], *bias = operands[kBias];
    const Moments<T> moments(line, x);
    const Vec<T> mean = moments.mean, scale = 1 / root_of(line, moments.squares / T(line.length) + line.parameter);
    line.set_statistic(operands[kMean], mean);
    line.set_statistic(operands[kScale], scale);
    if (weight && bias) {
      line.each(
          [=](auto load, auto store) { store(out, multiply_add((load(x) - mean) * scale, load(weight), load(bias))); });
    } else {
      line.each([=](auto load, auto store) {
        const Vec<T> plain = (load(x) - mean) * scale;
        store(out, weight ? plain * load(weight) : bias ? plain + load(bias) : plain);
      });
    }
  }
};

// Gives the input's gradient, and the terms whose sum over all lines is the weight's.
struct LayerNormBackward {
  enum { kOut, kTerms, kGrad, kX, kMean, kScale, kWeight };
  static constexpr char kRoles[] = "OOiirrI";

  template <typename T>
  static void apply(const Line<T>& line, T* const* operands) {
    T *out = operands[kOut], *terms = operands[kTerms];
    const T *grad = operands[kGrad], *x = operands[kX], *weight = operands[kWeight];
    const Vec<T> mean = line.statistic(operands[kMean]), scale = line.statistic(operands[kScale]);
    const auto plain = [=](auto load) { return (load(x) - mean) * scale; };
    const auto weighted = [=](auto load) { return weight ? load(grad) * load(weight) : load(grad); };
    if (terms) line.each([=](auto load, auto store) { store(terms, load(grad) * plain(load)); });
    if (!out) return;
    const Vec<T> level = line.sum([=](auto load, auto) { return weighted(load); }) / T(line.length);
    const Vec<T> slope = line.sum([=](auto load, auto) { return weighted(load) * plain(load); }) / T(line.length);
    line.each([=](auto load, auto store) { store(out, (weighted(load) - level - plain(load) * slope) * scale); });
  }
};

// In double, as eager does. The parameter is the correction.
template <bool kTakesRoot>
struct Spread {
  static constexpr char kRoles[] = "sSi";

  static void apply(const Line<double>& line, double* const* operands) {
    const Moments<double> moments(line, operands[2]);
    const Vec<double> variance = moments.squares / (line.length - line.parameter);
    line.set_statistic(operands[0], kTakesRoot ? root_of(line, variance) : variance);
    if (operands[1]) line.set_statistic(operands[1], moments.mean);
  }
};

}  // namespace fastexec::lines
