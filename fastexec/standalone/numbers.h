// Python's arithmetic where there is no Python. What Python would raise for, or 64 bits cannot hold, is an error.

#pragma once

#include <cstring>

#include "core/arithmetic.h"
#include "core/program.h"

namespace fastexec::numbers {

using namespace arithmetic;

template <typename T>
T as(Number number) {
  return std::visit([](auto value) { return static_cast<T>(value); }, number);
}

inline Number read(const char* from, DType dtype) {
  const auto get = [from](auto value) {
    std::memcpy(&value, from, sizeof value);
    return value;
  };
  if (dtype == DType::kFloat64) return get(double{});
  if (dtype == DType::kFloat32) return double{get(float{})};
  if (dtype == DType::kInt64) return get(Index{});
  if (dtype == DType::kInt32) return Index{get(int32_t{})};
  require(dtype == DType::kBool, "a program reads a number of type ", kDTypeNames[int(dtype)]);
  return *from != 0;
}

inline void write(char* to, DType dtype, Number number) {
  const auto put = [to](auto value) { std::memcpy(to, &value, sizeof value); };
  const double real = as<double>(number);
  if (dtype == DType::kFloat64) return put(real);
  if (dtype == DType::kFloat32) return put(static_cast<float>(real));
  if (dtype == DType::kBool) return put(real != 0);
  require(dtype == DType::kInt64, "a program writes a number of type ", kDTypeNames[int(dtype)]);
  require(!std::holds_alternative<double>(number) || std::abs(real) < 0x1p63,
          "expected a float that an int64 can hold");
  put(as<Index>(number));
}

inline std::optional<Number> of_integers(int function, Index a, Index b) {
  Index result = 1;
  const auto unless = [&](bool overflows) { return overflows ? std::nullopt : std::optional<Number>(result); };
  switch (function) {
    case kAdd:
      return unless(__builtin_add_overflow(a, b, &result));
    case kSub:
      return unless(__builtin_sub_overflow(a, b, &result));
    case kMul:
      return unless(__builtin_mul_overflow(a, b, &result));
    case kNeg:
    case kAbs:
      return a == INT64_MIN ? std::nullopt : plainly<Number>(function, a, b);
    case kLeftShift:
      return unless(b < 0 || b > 62 || __builtin_mul_overflow(a, Index{1} << b, &result));
    case kRightShift:
      return b < 0 ? std::nullopt : std::optional<Number>(a >> std::min<Index>(b, 63));
    case kFloorDiv:
    case kMod: {
      if (b == 0 || (a == INT64_MIN && b == -1)) return std::nullopt;
      const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
      return function == kMod ? a % b + (rounds_up ? b : 0) : a / b - rounds_up;
    }
    case kPow:
      if (b < 0) return std::nullopt;
      // Beyond 64 factors, the power either overflows or depends only on whether the exponent is odd.
      for (Index left = std::min(b, 64 + b % 2); left > 0; --left) {
        if (__builtin_mul_overflow(result, a, &result)) return std::nullopt;
      }
      return result;
  }
  return plainly<Number>(function, a, b);
}

inline std::optional<Number> of_reals(int function, double a, double b) {
  if (function == kTrueDiv) return b == 0 ? std::nullopt : std::optional<Number>(a / b);
  if (function == kFloorDiv || function == kMod) {
    if (b == 0) return std::nullopt;
    const double rest = std::fmod(a, b);
    const bool rounds_up = rest != 0 && (rest < 0) != (b < 0);
    return function == kMod ? rest + (rounds_up ? b : 0) : std::round((a - rest) / b) - rounds_up;
  }
  if (const std::optional<Number> plain = plainly<Number>(function, a, b)) return plain;
  // Python hands on NaN and infinity. It raises where they would come from other numbers.
  if (function == kPow && !(std::isfinite(a) && std::isfinite(b))) return std::pow(a, b);
  const bool keeps_infinity = function == kSqrt || function == kExp || function == kLog;
  return std::isnan(a) || (keeps_infinity && a == INFINITY) ? std::optional<Number>(a) : std::nullopt;
}

// A function of one number takes it twice.
inline Number compute(int function, Number a, Number b) {
  if (function == kItem || function == kConvert || function == kCast) return a;
  const int operation = function == kSum ? kAdd : function;
  const bool is_real = std::holds_alternative<double>(a) || std::holds_alternative<double>(b);
  const std::optional<Number> result =
      is_real ? of_reals(operation, as<double>(a), as<double>(b)) : of_integers(operation, as<Index>(a), as<Index>(b));
  if (result) return *result;
  const auto show = [](Number each) { return std::visit([](auto value) { return std::to_string(value); }, each); };
  refuse("Python's ", kNames[function], " has no result that a program can hold for ", show(a), " and ", show(b));
}

}  // namespace fastexec::numbers
