// Activations, inlined: a call into a vector math library costs more than a small layer's arithmetic.

namespace fastexec {

// exp(x) as 2 * half_power * (1 + fraction). It is zero below exp(-87), and NaN passes through.
struct Exponential {
  Vec half_power, fraction;
};

FASTEXEC_INLINE Exponential split_exp(Vec x) {
  using at::vec::fmadd;
  // Adding this rounds to an integer n, and leaves the biased exponent of 2^(n-1) in the low bits.
  const Vec rounder(12582912.f + 126.f);
  x = at::vec::clamp(x, Vec(-87.5f), Vec(89.f));
  const Vec rounded = fmadd(x, Vec(1.44269504f), rounder), n = rounded - rounder;
  // ln 2 comes in two parts, the first short enough that its product with n is exact.
  const Vec r = fmadd(n, Vec(-1.42860682e-6f), fmadd(n, Vec(-0.693145752f), x)), square = r * r;
  const Vec low = fmadd(r, Vec(1.f / 6), Vec(1.f / 2)), middle = fmadd(r, Vec(1.f / 120), Vec(1.f / 24));
  const Vec high = fmadd(r, Vec(1.f / 5040), Vec(1.f / 720));
  const Vec series = fmadd(fmadd(high, square, middle), square, low);
  const auto exponent = at::vec::cast<int32_t>(rounded) << at::vec::Vectorized<int32_t>(23);
  return {at::vec::cast<float>(exponent), fmadd(series, square, r)};
}

FASTEXEC_INLINE Vec exp(Vec x) {
  const auto [half_power, fraction] = split_exp(x);
  return half_power * at::vec::fmadd(fraction, Vec(2.f), Vec(2.f));
}

struct Relu {
  FASTEXEC_INLINED static Vec apply(Vec x) { return at::vec::clamp_min(x, Vec(0.f)); }  // keeps NaN
};

struct Sigmoid {
  FASTEXEC_INLINED static Vec apply(Vec x) { return Vec(1.f) / (Vec(1.f) + exp(x.neg())); }
};

struct Silu {
  FASTEXEC_INLINED static Vec apply(Vec x) { return x / (Vec(1.f) + exp(x.neg())); }
};

struct Tanh {
  // Built on exp(2x) - 1, taken without cancellation, so that small results keep their precision.
  FASTEXEC_INLINED static Vec apply(Vec x) {
    const auto [half_power, fraction] = split_exp(at::vec::clamp_max(x + x, Vec(20.f)));
    const Vec half_expm1 = at::vec::fmadd(half_power, fraction, half_power - Vec(0.5f));
    return half_expm1 / (half_expm1 + Vec(1.f));
  }
};

struct GeluTanh {
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  FASTEXEC_INLINED static Vec apply(Vec x) {
    const Vec minus_2u = x * at::vec::fmadd(x * x, Vec(-0.0713548163f), Vec(-1.59576912f));
    return x / (Vec(1.f) + exp(minus_2u));
  }
};

struct Gelu {
  // The normal tail by Abramowitz and Stegun's formula 26.2.17, whose error is below 7.5e-8.
  FASTEXEC_INLINED static Vec apply(Vec x) {
    using at::vec::fmadd;
    const Vec t = Vec(1.f) / fmadd(x.abs(), Vec(0.2316419f), Vec(1.f));
    Vec series = fmadd(t, Vec(0.5307027145f), Vec(-0.7265760135f));
    series = fmadd(series, t, Vec(0.7107068705f));
    series = fmadd(series, t, Vec(-0.142248368f));
    series = fmadd(series, t, Vec(0.127414796f));
    const Vec tail = series * t * exp(x * x * Vec(-0.5f));
    return x * Vec::blendv(Vec(1.f) - tail, tail, x < Vec(0.f));
  }
};

}  // namespace fastexec
