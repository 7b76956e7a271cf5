// Python's arithmetic on the numbers of a program, where its result is plain.

#pragma once

#include <cmath>
#include <optional>
#include <string_view>
#include <type_traits>

namespace fastexec::arithmetic {

// kItem and kConvert hand a number to or from a tensor. kCast is Python's float(), int() or bool() of a number.
enum Function {
  kItem,
  kConvert,
  kAdd,
  kSub,
  kMul,
  kTrueDiv,
  kFloorDiv,
  kMod,
  kPow,
  kNeg,
  kAbs,
  kLt,
  kLe,
  kEq,
  kNe,
  kGt,
  kGe,
  kAnd,
  kOr,
  kXor,
  kLeftShift,
  kRightShift,
  kMin,
  kMax,
  kSum,
  kCast,
  kSqrt,
  kExp,
  kLog,
  kSin,
  kCos,
  kRequireValid,  // of errors.py
};
constexpr std::string_view kNames[] = {
    "item", "convert", "add", "sub",  "mul",  "truediv", "floordiv", "mod", "pow", "neg",           "abs",
    "lt",   "le",      "eq",  "ne",   "gt",   "ge",      "and_",     "or_", "xor", "lshift",        "rshift",
    "min",  "max",     "sum", "cast", "sqrt", "exp",     "log",      "sin", "cos", "require_valid",
};

// Returns nothing where Python may raise, or has rules of its own. Integers must be too small to overflow.
template <typename Result, typename T>
std::optional<Result> plainly(int function, T a, T b) {
  switch (function) {
    case kLt:
      return a < b;
    case kLe:
      return a <= b;
    case kEq:
      return a == b;
    case kNe:
      return a != b;
    case kGt:
      return a > b;
    case kGe:
      return a >= b;
    case kMin:
      return b < a ? b : a;
    case kMax:
      return b > a ? b : a;
    case kAdd:
      return a + b;
    case kSub:
      return a - b;
    case kMul:
      return a * b;
    case kRequireValid:
      return a != 0 ? std::optional<Result>(true) : std::nullopt;
    case kNeg:
      return -a;
    case kAbs:
      return std::abs(a);
  }
  double result = NAN;
  if constexpr (std::is_integral_v<T>) {
    if (function == kAnd) return a & b;
    if (function == kOr) return a | b;
    if (function == kXor) return a ^ b;
    if (b >= 0 && b < 32 && (function == kLeftShift || function == kRightShift))
      return function == kLeftShift ? a << b : a >> b;
    if (a >= 0 && b > 0 && (function == kFloorDiv || function == kMod)) return function == kMod ? a % b : a / b;
  } else if (function == kPow) {
    result = std::pow(a, b);
  }
  const double x = a;
  if (function == kTrueDiv && b != 0) result = x / b;
  if (function == kSqrt) result = std::sqrt(x);
  if (function == kExp) result = std::exp(x);
  if (function == kLog) result = std::log(x);
  if (function == kSin) result = std::sin(x);
  if (function == kCos) result = std::cos(x);
  return std::isfinite(result) ? std::optional<Result>(result) : std::nullopt;
}

}  // namespace fastexec::arithmetic
