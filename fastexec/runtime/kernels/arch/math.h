// Elementary functions of vectors of floats or doubles, inlined: on a small tensor, a call into a math library costs
// more than the arithmetic. Each is within a few ulp over its whole range, subnormals included.

#pragma once

#include <array>
#include <limits>

#include "arch/vector.h"

namespace fastexec {

template <typename V>
using Lane = std::decay_t<decltype(V{}[0])>;

template <typename V>
concept Floats = std::is_same_v<V, Vec<float>> || std::is_same_v<V, Vec<double>>;

// The binary format of the lanes of V.
template <Floats V>
struct Format {
  using T = Lane<V>;
  static constexpr bool kSingle = sizeof(T) == 4;
  using Word = std::conditional_t<kSingle, uint32_t, uint64_t>;
  using Bits = Vec<Word>;
  static constexpr int kFraction = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  static constexpr Word kSign = Word{1} << (8 * sizeof(T) - 1);
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  // Adding this rounds a small number to an integer, which is then in the low bits of the sum.
  static constexpr T kRounder = T(Word{3} << (kFraction - 1));
  // ln 2 in two parts, the first short enough that its product with an exponent is exact.
  static constexpr T kLn2High = kSingle ? 0.693145751953125 : 0x1.62e42feep-1;
  static constexpr T kLn2Low = kSingle ? 1.42860682030941723e-6 : 0x1.a39ef35793c76p-33;
};

template <Floats V>
FASTEXEC_INLINE V all(double value) {
  return splat(static_cast<Lane<V>>(value));
}

// NaN in `x` passes through both of these, which are one instruction each.
template <Floats V>
FASTEXEC_INLINE V at_least(V x, V low) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 64>>) return _mm512_maskz_max_ps(0xffff, low, x);
  if constexpr (std::is_same_v<V, Vec<double, 64>>) return _mm512_maskz_max_pd(0xff, low, x);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 32>>) return _mm256_max_ps(low, x);
  if constexpr (std::is_same_v<V, Vec<double, 32>>) return _mm256_max_pd(low, x);
#endif
  return low > x ? low : x;
}

template <Floats V>
FASTEXEC_INLINE V at_most(V x, V high) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 64>>) return _mm512_maskz_min_ps(0xffff, high, x);
  if constexpr (std::is_same_v<V, Vec<double, 64>>) return _mm512_maskz_min_pd(0xff, high, x);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 32>>) return _mm256_min_ps(high, x);
  if constexpr (std::is_same_v<V, Vec<double, 32>>) return _mm256_min_pd(high, x);
#endif
  return high < x ? high : x;
}

template <Floats V>
FASTEXEC_INLINE V magnitude_of(V x) {
  return (V)((typename Format<V>::Bits)x & ~Format<V>::kSign);
}

template <Floats V>
FASTEXEC_INLINE V with_sign_of(V value, V sign) {
  using Bits = typename Format<V>::Bits;
  return (V)((Bits)magnitude_of(value) | ((Bits)sign & Format<V>::kSign));
}

// c[0] + c[1] x + c[2] x^2 + ..., two terms at a time, which halves the chain of dependent instructions.
template <size_t From = 0, Floats V, size_t Count>
FASTEXEC_INLINE V polynomial(V x, const std::array<double, Count>& c) {
  if constexpr (From + 1 == Count) {
    return all<V>(c[From]);
  } else {
    const V low = multiply_add(x, all<V>(c[From + 1]), all<V>(c[From]));
    if constexpr (From + 2 == Count) {
      return low;
    } else {
      return multiply_add(x * x, polynomial<From + 2>(x, c), low);
    }
  }
}

// 1 / first!, sign / (first + step)!, 1 / (first + 2 step)!, ...
template <size_t Count>
constexpr std::array<double, Count> taylor_terms(int first, int step, double sign) {
  std::array<double, Count> terms{};
  double term = 1;
  for (int n = 1, done = 0; done < int{Count}; ++n) {
    term /= n;
    if (n == first + done * step) terms[done++] = term, term *= sign;
  }
  return terms;
}

// exp(x) as 2^n (1 + fraction), where `rounded` is n + offset + kRounder.
template <Floats V>
FASTEXEC_INLINE V exp_fraction(V x, int offset, V& rounded) {
  using F = Format<V>;
  const V rounder = splat(F::kRounder + offset);
  rounded = multiply_add(x, all<V>(1.4426950408889634), rounder);
  const V n = rounded - rounder;
  const V r = multiply_add(n, splat(-F::kLn2Low), multiply_add(n, splat(-F::kLn2High), x));
  constexpr auto terms = taylor_terms<(F::kSingle ? 6 : 12)>(2, 1, 1);
  return multiply_add(polynomial(r, terms), r * r, r);
}

// 2^n is made in two halves, so that the product overflows and underflows as it should. Both are zero at the lower
// bound, because a product that underflows is slow on some processors, and masks are full of -inf.
template <Floats V>
FASTEXEC_INLINE V exp(V x) {
  using F = Format<V>;
  V rounded;
  x = at_most(at_least(x, all<V>(F::kSingle ? -176 : -1418.2)), all<V>(F::kSingle ? 89 : 710));
  const V fraction = exp_fraction(x, 2 * F::kBias, rounded);
  const auto both = (typename F::Bits)rounded, half = both >> 1;
  const V first = (V)(half << F::kFraction), second = (V)((both - half) << F::kFraction);
  return multiply_add(fraction, first, first) * second;
}

// (exp(x) - 1) / 2 without cancellation. The halving keeps 2^n finite.
template <Floats V>
FASTEXEC_INLINE V half_expm1(V x) {
  using F = Format<V>;
  V rounded;
  x = at_most(at_least(x, all<V>(-80)), all<V>(F::kSingle ? 89 : 710));
  const V fraction = exp_fraction(x, F::kBias - 1, rounded);
  const V half_power = (V)((typename F::Bits)rounded << F::kFraction);
  return multiply_add(half_power, fraction, half_power - all<V>(0.5));
}

template <Floats V>
FASTEXEC_INLINE V expm1(V x) {
  return magnitude_of(x) < all<V>(1e-20) ? x : half_expm1(x) * all<V>(2);
}

template <Floats V>
FASTEXEC_INLINE V log(V x) {
  using F = Format<V>;
  using Bits = typename F::Bits;
  const auto subnormal = x < splat(std::numeric_limits<Lane<V>>::min());
  // x is 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const Bits low = (Bits)all<V>(0.7071067811865476);
  const Bits moved = (Bits)(subnormal ? x * all<V>(0x1p54) : x) + ((Bits)all<V>(1) - low);
  const V biased = (V)(moved >> F::kFraction | (Bits)splat(F::kRounder));
  const V n = biased - (subnormal ? splat(F::kRounder + F::kBias + 54) : splat(F::kRounder + F::kBias));
  const V f = (V)((moved & ((typename F::Word{1} << F::kFraction) - 1)) + low) - all<V>(1);
  // log(1 + f) is 2 atanh(s), and 2 s is f - s f.
  constexpr auto terms = [] {
    std::array<double, (F::kSingle ? 4 : 10)> terms{};
    for (size_t k = 0; k < terms.size(); ++k) terms[k] = 2.0 / (2 * k + 3);
    return terms;
  }();
  const V s = f / (f + all<V>(2)), square = s * s;
  const V rest = multiply_add(s, multiply_add(square, polynomial(square, terms), -f), n * F::kLn2Low);
  const V result = multiply_add(n, splat(F::kLn2High), f + rest);
  const V outside = x == V{} ? splat(-F::kInfinity) : splat(std::numeric_limits<Lane<V>>::quiet_NaN());
  return x > V{} ? (x < F::kInfinity ? result : x) : outside;
}

template <Floats V>
FASTEXEC_INLINE V log1p(V x) {
  const V sum = x + all<V>(1), lost = x - (sum - all<V>(1));
  const V correction = lost / sum;  // NaN at -1 and at infinity
  return sum == all<V>(1) ? x : log(sum) + (correction == correction ? correction : V{});
}

template <Floats V>
FASTEXEC_INLINE V sigmoid(V x) {
  return all<V>(1) / (all<V>(1) + exp(-x));
}

template <Floats V>
FASTEXEC_INLINE V tanh(V x) {
  const V half = half_expm1(at_most(x + x, all<V>(40)));
  return magnitude_of(x) < all<V>(1e-20) ? x : half / (half + all<V>(1));
}

}  // namespace fastexec
