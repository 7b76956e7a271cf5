// Python's arithmetic on the numbers of a program. Whatever is not plain is left to Python, for its very errors.

#pragma once

#include <torch/csrc/utils/pybind.h>

#include <cmath>
#include <optional>
#include <string_view>

#include "number_kernels.h"

namespace fastexec {

inline PyObject* to_python(const c10::Scalar& number) {
  if (number.isBoolean()) return PyBool_FromLong(number.toBool());
  return number.isFloatingPoint() ? PyFloat_FromDouble(number.toDouble()) : PyLong_FromLongLong(number.toLong());
}

}  // namespace fastexec

namespace fastexec::arithmetic {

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
  if (dtype == c10::kLong) return checked || !number.isUnsigned() ? put(number.toLong()) : put(number.toUInt64());
  TORCH_CHECK(dtype == c10::kFloat, "a program writes a number of type ", dtype);
  put(checked || !number.isFloatingPoint() ? number.toFloat() : static_cast<float>(number.toDouble()));
}

// Writes the result to `out`, unless that takes Python: then it returns false.
inline bool compute_plainly(int function, const c10::Scalar& a, const c10::Scalar& b, char* out,
                            c10::ScalarType dtype) {
  // Small enough that no result overflows, and that a float holds it.
  const auto is_plain = [](const c10::Scalar& each) {
    return each.isFloatingPoint() || std::abs(each.toDouble()) < 2e9;
  };
  std::optional<c10::Scalar> result;
  if (function == kItem || function == kConvert || function == kCast) {
    if (function == kConvert || dtype != c10::kLong || !a.isFloatingPoint() || std::abs(a.toDouble()) < 9e18)
      result = a;
  } else if (is_plain(a) && is_plain(b)) {
    const bool is_float = a.isFloatingPoint() || b.isFloatingPoint();
    result = is_float ? plainly<c10::Scalar>(function, a.toDouble(), b.toDouble())
                      : plainly<c10::Scalar>(function, a.toLong(), b.toLong());
  }
  if (result) write_number(out, dtype, *result, function == kConvert);
  return result.has_value();
}

inline py::object call_python(int function, const py::list& operands, c10::ScalarType dtype) {
  const char* module = function >= kSqrt ? "math" : function >= kMin || function == kItem ? "builtins" : "operator";
  if (function == kRequireValid) module = "fastexec.errors";
  const char* name = kNames[function].data();
  if (function == kItem || function == kCast)
    name = dtype == c10::kLong ? "int" : dtype == c10::kBool ? "bool" : "float";
  const py::object callee = py::module::import(module).attr(name);
  if (function == kSum) return callee(operands[py::slice(1, operands.size(), 1)], operands[0]);
  return callee(*operands);
}

// Writes the result to `out`. An int that 64 bits cannot hold is returned instead. Needs the GIL.
inline py::object compute_by_python(int function, const py::list& operands, char* out, c10::ScalarType dtype) {
  py::object result = call_python(function, operands, dtype);
  if (PyFloat_Check(result.ptr()) && dtype == c10::kDouble) {
    write_number(out, dtype, result.cast<double>(), false);
    return {};
  }
  TORCH_CHECK(PyLong_Check(result.ptr()), "fastexec expected ", kNames[function],
              " of a tensor's item() to give a number of type ", dtype, ", and got ",
              py::repr(result).cast<std::string>(), ". Compute it outside the jitted function.");
  int overflow = 0;
  const int64_t whole = PyLong_AsLongLongAndOverflow(result.ptr(), &overflow);
  write_number(out, dtype, overflow ? numbers::kBigInt : whole, false);
  return overflow ? result : py::object();
}

// What torch makes of an int past 64 signed bits: an unsigned one, or an OverflowError.
inline c10::Scalar as_argument(const py::object& big_int) {
  const py::gil_scoped_acquire gil;
  const uint64_t value = PyLong_AsUnsignedLongLong(big_int.ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  return value;
}

}  // namespace fastexec::arithmetic
