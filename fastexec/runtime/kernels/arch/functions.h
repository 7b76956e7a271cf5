// More functions of vectors, to the same standard as those of math.h. Rare arguments go to the C library.

#pragma once

#include <numbers>

#include "arch/lanes.h"

namespace fastexec {

// The sine and cosine of x - n pi/2, and n in the low bits of `quarters`.
template <Floats V>
struct Quadrant {
  using F = Format<V>;
  V sine, cosine;
  typename F::Bits quarters;

  // Three parts of pi/2 are too few for larger angles. They have one sign, which keeps that of zero.
  static FASTEXEC_INLINE bool reaches(V x) { return !any_lane(magnitude_of(x) > all<V>(F::kSingle ? 0x1p18 : 0x1p30)); }

  FASTEXEC_INLINE explicit Quadrant(V x) {
    const V sum = multiply_add(x, all<V>(2 / std::numbers::pi), splat(F::kRounder)), n = sum - F::kRounder;
    V r = fused_multiply_add(n, all<V>(F::kSingle ? -0x1.921fb4p0 : -0x1.921fb54442d18p0), x);
    r = fused_multiply_add(n, all<V>(F::kSingle ? -0x1.4442d0p-24 : -0x1.1a62633145c06p-54), r);
    r = fused_multiply_add(n, all<V>(F::kSingle ? -0x1.84698ap-48 : -0x1.c1cd129024e09p-107), r);
    constexpr auto odd = taylor_terms<(F::kSingle ? 4 : 8)>(3, 2, -1);
    constexpr auto even = taylor_terms<(F::kSingle ? 4 : 8)>(2, 2, -1);
    const V square = r * r;
    sine = r * multiply_add(-square, polynomial(square, odd), all<V>(1));
    cosine = multiply_add(-square, polynomial(square, even), all<V>(1));
    quarters = (typename F::Bits)sum;
  }

  FASTEXEC_INLINE V sine_after(int turns) const {
    const auto n = quarters + turns;
    return (V)((typename F::Bits)((n & 1) == 0 ? sine : cosine) ^ (n >> 1 << (8 * sizeof(Lane<V>) - 1)));
  }
};

template <Floats V>
FASTEXEC_INLINE V sin(V x) {
  if (!Quadrant<V>::reaches(x)) return each_lane_slowly([](auto lane) { return std::sin(lane); }, x);
  return Quadrant<V>(x).sine_after(0);
}

template <Floats V>
FASTEXEC_INLINE V cos(V x) {
  if (!Quadrant<V>::reaches(x)) return each_lane_slowly([](auto lane) { return std::cos(lane); }, x);
  return Quadrant<V>(x).sine_after(1);
}

template <Floats V>
FASTEXEC_INLINE V tan(V x) {
  if (!Quadrant<V>::reaches(x)) return each_lane_slowly([](auto lane) { return std::tan(lane); }, x);
  const Quadrant<V> angle(x);
  return angle.sine_after(0) / angle.sine_after(1);
}

template <Floats V>
FASTEXEC_INLINE V atan2(V y, V x) {
  using F = Format<V>;
  const V across = magnitude_of(x), up = magnitude_of(y);
  const auto steep = up > across;
  const V ratio = up == across ? (up == V{} ? V{} : all<V>(1)) : (steep ? across : up) / (steep ? up : across);
  // Beyond tan(pi/8), the angle is measured from the diagonal.
  const auto far = ratio > all<V>(0.41421356237309503);
  const V t = far ? (ratio - all<V>(1)) / (ratio + all<V>(1)) : ratio;
  constexpr auto terms = [] {
    std::array<double, (F::kSingle ? 8 : 20)> terms{};
    for (size_t k = 0; k < terms.size(); ++k) terms[k] = (k % 2 ? 1.0 : -1.0) / (2 * k + 3);
    return terms;
  }();
  V angle = multiply_add(t * t * t, polynomial(t * t, terms), t) + (far ? all<V>(std::numbers::pi / 4) : V{});
  angle = steep ? all<V>(std::numbers::pi / 2) - angle : angle;
  return with_sign_of((typename F::Bits)x >= F::kSign ? all<V>(std::numbers::pi) - angle : angle, y);
}

// These two are right only while exp(|x|) is finite.
template <Floats V>
FASTEXEC_INLINE V sinh(V x) {
  const V size = magnitude_of(x), half = half_expm1(size);
  return size < all<V>(1e-20) ? x : with_sign_of(half + half / (half + half + all<V>(1)), x);
}

template <Floats V>
FASTEXEC_INLINE V cosh(V x) {
  const V power = exp(magnitude_of(x));
  return multiply_add(power, all<V>(0.5), all<V>(0.5) / power);
}

// Exact at powers of two.
template <Floats V>
FASTEXEC_INLINE V log2(V x) {
  using F = Format<V>;
  const V result = log(x) * all<V>(std::numbers::log2e);
  const auto is_power = ((typename F::Bits)(x < all<V>(1) ? x * all<V>(0x1p54) : x) << (F::kSingle ? 9 : 12)) == 0;
  return is_power ? rounded<Towards::kNearest>(result) : result;
}

// Exact: while the quotient is a small integer, one fused product leaves a remainder that the format can hold.
template <Floats V>
FASTEXEC_INLINE V fmod(V x, V y) {
  using F = Format<V>;
  const V a = magnitude_of(x), b = magnitude_of(y), quotient = rounded<Towards::kZero>(a / b);
  if (any_lane(((quotient > all<V>(F::kSingle ? 0x1p22 : 0x1p51)) & (b != V{})) | (b == F::kInfinity))) {
    return each_lane_slowly([](auto... lanes) { return std::fmod(lanes...); }, x, y);
  }
  const V rest = fused_multiply_add(-quotient, b, a);
  return with_sign_of(rest < V{} ? rest + b : rest, x);
}

// The normal distribution's tail beyond u, which is 2^p(u) / 2, to an absolute 2e-8. Both polynomials are minimax
// fits: p falls below -126 before u = 16, and the one for 2^r, on [-1/2, 1/2], is good to a relative 8e-8.
FASTEXEC_INLINE Vec<float> normal_tail(Vec<float> u) {
  using V = Vec<float>;
  constexpr std::array p{-1.15110604,    -0.459198281,   -0.0525336148, 0.00712686753,
                         -1.91705337e-4, -1.61293114e-4, 3.37376702e-5, -2.33493732e-6};
  constexpr std::array power{1.00000007, 0.693146967, 0.240221196, 0.0555071328, 0.00967554668, 0.00132764872};
  constexpr float rounder = Format<V>::kRounder + 126;
  u = at_most(u, all<V>(16));
  const V exponent = at_least(u * polynomial(u, p), all<V>(-126)), sum = exponent + rounder;
  return (V)((Vec<uint32_t>)sum << 23) * polynomial(exponent - (sum - rounder), power);
}

FASTEXEC_INLINE Vec<float> normal_cdf(Vec<float> x) {
  const Vec<float> tail = normal_tail(magnitude_of(x));
  return x < 0 ? tail : 1 - tail;
}

FASTEXEC_INLINE Vec<float> erf(Vec<float> x) {
  constexpr auto terms = [] {
    auto terms = taylor_terms<10>(1, 1, -1);
    for (size_t k = 0; k < terms.size(); ++k) terms[k] *= -2 * std::numbers::inv_sqrtpi / (2 * k + 3);
    return terms;
  }();
  const Vec<float> size = magnitude_of(x), square = x * x;
  const Vec<float> near =
      x * multiply_add(square, polynomial(square, terms), splat(2 * std::numbers::inv_sqrtpi_v<float>));
  return size < 1 ? near : with_sign_of(1 - 2 * normal_tail(size * std::numbers::sqrt2_v<float>), x);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
template <Floats V>
FASTEXEC_INLINE V gelu_by_tanh(V x) {
  return x / (all<V>(1) + exp(x * multiply_add(x * x, all<V>(-0.07135481627260025), all<V>(-1.5957691216057308))));
}

}  // namespace fastexec
