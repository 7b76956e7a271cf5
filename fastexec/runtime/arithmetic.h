// Python's arithmetic on the numbers of a program. Whatever is not plain is left to Python, for its very errors.

#pragma once

#include <torch/csrc/utils/pybind.h>

#include <cmath>
#include <optional>
#include <string_view>

#include "kernels/kernel.h"

namespace fastexec {

inline PyObject* to_python(const c10::Scalar& number) {
  if (number.isBoolean()) return PyBool_FromLong(number.toBool());
  return number.isFloatingPoint() ? PyFloat_FromDouble(number.toDouble()) : PyLong_FromLongLong(number.toLong());
}

}  // namespace fastexec

namespace fastexec::arithmetic {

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
  kMin,
  kMax,
  kSqrt,
  kExp,
  kLog,
  kSin,
  kCos,
};
constexpr std::string_view kNames[] = {
    "item", "convert", "add", "sub", "mul", "truediv", "floordiv", "mod",  "pow", "neg", "abs", "lt",
    "le",   "eq",      "ne",  "gt",  "ge",  "min",     "max",      "sqrt", "exp", "log", "sin", "cos",
};

inline c10::Scalar read_number(const char* from, c10::ScalarType dtype) {
  const auto as = [from](auto value) {
    std::memcpy(&value, from, sizeof value);
    return c10::Scalar(value);
  };
  switch (dtype) {
    case c10::kDouble:
      return as(double{});
    case c10::kFloat:
      return as(float{});
    case c10::kLong:
      return as(int64_t{});
    case c10::kInt:
      return as(int32_t{});
    case c10::kBool:
      return *from != 0;
    default:
      TORCH_CHECK(false, "a program reads a number of type ", dtype);
  }
}

inline void write_number(char* to, c10::ScalarType dtype, const c10::Scalar& number, bool checked) {
  const auto put = [to](auto value) { std::memcpy(to, &value, sizeof value); };
  if (dtype == c10::kDouble) return put(number.toDouble());
  if (dtype == c10::kBool) return put(number.toDouble() != 0);
  if (dtype == c10::kLong) return put(number.toLong());
  TORCH_CHECK(dtype == c10::kFloat, "a program writes a number of type ", dtype);
  put(checked || !number.isFloatingPoint() ? number.toFloat() : static_cast<float>(number.toDouble()));
}

template <typename T>
std::optional<c10::Scalar> plainly(int function, T a, T b) {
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
    case kNeg:
      return -a;
    case kAbs:
      return std::abs(a);
  }
  double result = NAN;
  if constexpr (std::is_integral_v<T>) {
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
  return std::isfinite(result) ? std::optional<c10::Scalar>(result) : std::nullopt;
}

inline c10::Scalar by_python(int function, c10::ArrayRef<c10::Scalar> operands, c10::ScalarType dtype) {
  const py::gil_scoped_acquire gil;
  py::list given;
  for (const auto& each : operands) given.append(py::reinterpret_steal<py::object>(to_python(each)));
  const char* module = function >= kSqrt ? "math" : function >= kMin || function == kItem ? "builtins" : "operator";
  const py::object result =
      py::module::import(module).attr(function == kItem ? "int" : kNames[function].data())(*given);
  if (PyFloat_Check(result.ptr()) && dtype == c10::kDouble) return result.cast<double>();
  int overflow = 1;
  const int64_t whole = PyLong_Check(result.ptr()) ? PyLong_AsLongLongAndOverflow(result.ptr(), &overflow) : 0;
  TORCH_CHECK(!overflow, "fastexec expected ", kNames[function], " of a tensor's item() to give a number of type ",
              dtype, ", and got ", py::repr(result).cast<std::string>(), ". Compute it outside the jitted function.");
  return whole;
}

inline void compute(int function, c10::ArrayRef<c10::Scalar> operands, char* out, c10::ScalarType dtype) {
  const c10::Scalar &a = operands.front(), &b = operands.back();
  // Small enough that no result overflows, and that a float holds it.
  const auto is_plain = [](const c10::Scalar& each) {
    return each.isFloatingPoint() || std::abs(each.toDouble()) < 2e9;
  };
  std::optional<c10::Scalar> result;
  if (function == kItem || function == kConvert) {
    if (function == kConvert || dtype != c10::kLong || !a.isFloatingPoint() || std::abs(a.toDouble()) < 9e18)
      result = a;
  } else if (is_plain(a) && is_plain(b)) {
    const bool is_float = a.isFloatingPoint() || b.isFloatingPoint();
    result = is_float ? plainly(function, a.toDouble(), b.toDouble()) : plainly(function, a.toLong(), b.toLong());
  }
  write_number(out, dtype, result ? *result : by_python(function, operands, dtype), function == kConvert);
}

}  // namespace fastexec::arithmetic
