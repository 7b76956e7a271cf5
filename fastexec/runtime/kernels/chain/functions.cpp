// The steps that approximate a function of real numbers.

#include "arch/functions.h"

#include "chain/steps.h"

namespace fastexec::chain {
namespace {

constexpr int kCost = 10;

template <size_t Arity = 1, typename F>
Primitive vectorized(DType dtype, F function) {
  return for_floats(dtype, [&]<typename T>(T) { return on_vectors<T, T, Arity>(function, kCost); });
}

// The rules give these only small tensors.
template <size_t Arity = 1, typename F>
Primitive from_libm(DType dtype, F function) {
  return for_floats(dtype, [&]<typename T>(T) { return on_numbers<T, Arity>(function); });
}

template <size_t Arity = 1, typename OfFloats, typename OfDouble>
Primitive vectorized_for_float(DType dtype, OfFloats of_floats, OfDouble of_double) {
  if (dtype == DType::kFloat32) return on_vectors<float, float, Arity>(of_floats, kCost);
  return dtype == DType::kFloat64 ? on_numbers<double, Arity>(of_double) : Primitive{};
}

// Where ATen's results overflow depends on the math library that it was built with.
template <typename F>
Primitive hyperbolic(DType dtype, F function) {
  return for_floats(dtype, [&]<typename T>(T) {
    return refusing<T, 1>(function, [](auto x) { return magnitude_of(x) > T(sizeof(T) == 4 ? 88 : 709); }, kCost);
  });
}

// What has the sign of the divisor.
template <Floats V>
FASTEXEC_INLINE auto needs_wrapping(V rest, V divisor) {
  return (rest != 0) & ((divisor < 0) ^ (rest < 0));
}

template <Floats V>
FASTEXEC_INLINE V remainder(V a, V b) {
  const V rest = fmod(a, b);
  return needs_wrapping(rest, b) ? rest + b : rest;
}

// As Python's, which agrees with the remainder where the quotient rounds to an integer.
template <Floats V>
FASTEXEC_INLINE V floor_divide(V a, V b) {
  const V rest = fmod(a, b), truncated = (a - rest) / b;
  const V quotient = needs_wrapping(rest, b) ? truncated - 1 : truncated, whole = rounded<Towards::kDown>(quotient);
  const V result = quotient - whole > all<V>(0.5) ? whole + 1 : whole;
  return b == 0 ? a / b : quotient == 0 ? with_sign_of(V{}, a / b) : result;
}

// In doubles, whose spare digits take up the error that the exponent magnifies.
struct FloatPower {
  template <typename Half>
  FASTEXEC_INLINE Half operator()(Half base, Half exponent) const {
    const Vec<double> x = cast_lanes<double>(base), y = cast_lanes<double>(exponent);
    const Vec<double> size = magnitude_of(x), power = exp(y * log(size));
    if (!any_lane((x <= 0) | (power != power))) return cast_lanes<float>(power);
    const auto whole = rounded<Towards::kZero>(y) == y, odd = whole & (rounded<Towards::kZero>(y * 0.5) != y * 0.5);
    const Vec<double> signed_power = odd ? with_sign_of(power, x) : power;
    const auto is_one = (y == 0) | (x == 1) | ((size == 1) & (magnitude_of(y) == INFINITY));
    const auto has_no_root = (x < 0) & (size < INFINITY) & ~whole;
    return cast_lanes<float>(is_one ? splat(1.0) : has_no_root ? splat<double>(NAN) : signed_power);
  }
};

bool float_power(const Step& step, Frame frame, Index count) {
  const auto visit = [](char* out, auto base, auto exponent) { write(out, FloatPower{}(base, exponent)); };
  sweep<kLanes<double>, float, float, float>(step, frame, count, visit, std::make_index_sequence<2>{});
  return true;
}

}  // namespace

Primitive find_function(Index name, DType dtype) {
  switch (name) {
    case named("exp"):
      return vectorized(dtype, [](auto x) { return exp(x); });
    case named("expm1"):
      return vectorized(dtype, [](auto x) { return expm1(x); });
    case named("log"):
      return vectorized(dtype, [](auto x) { return log(x); });
    case named("log1p"):
      return vectorized(dtype, [](auto x) { return log1p(x); });
    case named("log2"):
      return vectorized(dtype, [](auto x) { return log2(x); });
    case named("sin"):
      return vectorized(dtype, [](auto x) { return sin(x); });
    case named("cos"):
      return vectorized(dtype, [](auto x) { return cos(x); });
    case named("tan"):
      return vectorized(dtype, [](auto x) { return tan(x); });
    case named("atan2"):
      return vectorized<2>(dtype, [](auto y, auto x) { return atan2(y, x); });
    case named("sinh"):
      return hyperbolic(dtype, [](auto x) { return sinh(x); });
    case named("cosh"):
      return hyperbolic(dtype, [](auto x) { return cosh(x); });
    case named("tanh"):
      return vectorized(dtype, [](auto x) { return tanh(x); });
    case named("sigmoid"):
      return vectorized(dtype, [](auto x) { return sigmoid(x); });
    case named("silu"):
      return vectorized(dtype, [](auto x) { return x / (1 + exp(-x)); });
    case named("gelu_by_tanh"):
      return vectorized(dtype, [](auto x) { return gelu_by_tanh(x); });
    case named("fmod"):
      return vectorized<2>(dtype, [](auto a, auto b) { return fmod(a, b); });
    case named("remainder"):
      return vectorized<2>(dtype, [](auto a, auto b) { return remainder(a, b); });
    case named("floor_divide"):
      return vectorized<2>(dtype, [](auto a, auto b) { return floor_divide(a, b); });
    case named("erf"):
      return vectorized_for_float(dtype, [](auto x) { return erf(x); }, [](double x) { return std::erf(x); });
    case named("normal_cdf"):
      return vectorized_for_float(
          dtype, [](auto x) { return normal_cdf(x); },
          [](double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; });
    case named("gelu"):
      return vectorized_for_float(
          dtype, [](auto x) { return x * normal_cdf(x); },
          [](double x) { return x * (std::erfc(-x / std::numbers::sqrt2) / 2); });
    case named("pow"):
      if (dtype == DType::kFloat32) return {float_power, 2, dtype, {dtype, dtype}, kLanes<double>, 4 * kCost};
      return from_libm<2>(dtype, [](auto x, auto y) { return std::pow(x, y); });
    case named("hypot"):
      return from_libm<2>(dtype, [](auto x, auto y) { return std::hypot(x, y); });
    case named("exp2"):
      return from_libm(dtype, [](auto x) { return std::exp2(x); });
    case named("log10"):
      return from_libm(dtype, [](auto x) { return std::log10(x); });
    case named("asinh"):
      return from_libm(dtype, [](auto x) { return std::asinh(x); });
    case named("acosh"):
      return from_libm(dtype, [](auto x) { return std::acosh(x); });
    case named("erfc"):
      return from_libm(dtype, [](auto x) { return std::erfc(x); });
    case named("lgamma"):
      return from_libm(dtype, [](double x) {
        int sign;  // std::lgamma leaves it in a global
        return lgamma_r(x, &sign);
      });
    default:
      return {};
  }
}

}  // namespace fastexec::chain
