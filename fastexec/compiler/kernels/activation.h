// Activations, inlined: a call into a vector math library costs more than a small layer's arithmetic.

namespace fastexec {

// c0 + c1 x + c2 x^2 + ..., two terms at a time, which halves the chain of dependent instructions.
template <typename... Floats>
FASTEXEC_INLINE Vec polynomial(Vec x, float c0, float c1, Floats... higher) {
  const Vec low = at::vec::fmadd(x, Vec(c1), Vec(c0));
  if constexpr (sizeof...(higher) == 0) return low;
  else return at::vec::fmadd(x * x, polynomial(x, higher...), low);
}

// Adding this rounds to an integer n, and leaves the biased exponent of 2^(n-1) in the low bits.
constexpr float kRounder = 12582912.f + 126.f;

// 2^(n-1) from n + kRounder, for n up to 128. It is zero at n = -126, the least that it takes.
FASTEXEC_INLINE Vec half_power_of_two(Vec rounded) {
  return at::vec::cast<float>(at::vec::cast<int32_t>(rounded) << at::vec::Vectorized<int32_t>(23));
}

// exp(x) as 2 * half_power * (1 + fraction). It is zero below exp(-87), and NaN passes through.
struct Exponential {
  Vec half_power, fraction;
};

FASTEXEC_INLINE Exponential split_exp(Vec x) {
  using at::vec::fmadd;
  x = at::vec::clamp(x, Vec(-87.5f), Vec(89.f));
  const Vec rounded = fmadd(x, Vec(1.44269504f), Vec(kRounder)), n = rounded - Vec(kRounder);
  // ln 2 comes in two parts, the first short enough that its product with n is exact.
  const Vec r = fmadd(n, Vec(-1.42860682e-6f), fmadd(n, Vec(-0.693145752f), x));
  const Vec series = polynomial(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return {half_power_of_two(rounded), fmadd(series, r * r, r)};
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
  // The normal tail beyond u is 2^p(u) / 2. Both polynomials are minimax fits: p to 2e-8 in the result, and it
  // falls below -126 before u = 16; the one for 2^r, on [-1/2, 1/2], to a relative 8e-8.
  FASTEXEC_INLINED static Vec apply(Vec x) {
    const Vec u = at::vec::clamp_max(x.abs(), Vec(16.f));
    const Vec p = u * polynomial(u, -1.15110604f, -0.459198281f, -0.0525336148f, 0.00712686753f, -1.91705337e-4f,
                                 -1.61293114e-4f, 3.37376702e-5f, -2.33493732e-6f);
    const Vec exponent = at::vec::clamp_min(p, Vec(-126.f)), rounded = exponent + Vec(kRounder);
    const Vec r = exponent - (rounded - Vec(kRounder));
    const Vec mantissa =
        polynomial(r, 1.00000007f, 0.693146967f, 0.240221196f, 0.0555071328f, 0.00967554668f, 0.00132764872f);
    const Vec tail = half_power_of_two(rounded) * mantissa;
    return x * Vec::blendv(Vec(1.f) - tail, tail, x < Vec(0.f));
  }
};

}  // namespace fastexec
