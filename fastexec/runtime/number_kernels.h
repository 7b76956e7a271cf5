// Kernels for a program's arithmetic and checks, as long as their numbers are plain. For others they decline, and the
// frame does the instruction itself. An optimizer's step has a dozen such instructions for each parameter.

#pragma once

#include <cfloat>
#include <cstring>

#include "core/arithmetic.h"
#include "core/plan.h"

namespace fastexec::numbers {

// Stands in memory for an int that 64 bits cannot hold.
constexpr Index kBigInt = INT64_MIN;

// A float, or an int or a bool.
struct Plain {
  Index integer = 0;
  double real = 0;
  bool is_float = false;

  Plain() = default;
  Plain(bool value) : integer(value), real(value) {}
  Plain(Index value) : integer(value), real(value) {}
  Plain(double value) : real(value), is_float(true) {}

  // Small enough that no result overflows, and that a float holds it.
  bool is_small() const { return integer > -2'000'000'000 && integer < 2'000'000'000; }
};

template <class T>
T load(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline bool can_hold_a_number(const Window& window) {
  const DType dtype = window.type.dtype.value_or(DType::kInt8);
  return window.device.is_host() &&
         (dtype == DType::kFloat64 || dtype == DType::kFloat32 || dtype == DType::kInt64 || dtype == DType::kBool);
}

inline Plain load(const char* from, DType dtype) {
  if (dtype == DType::kFloat64) return load<double>(from);
  if (dtype == DType::kFloat32) return double(load<float>(from));
  return dtype == DType::kInt64 ? Plain(load<Index>(from)) : Plain(*from != 0);
}

// Returns false where torch or Python may refuse the conversion.
inline bool store(char* to, DType dtype, const Plain& number) {
  const auto put = [to](auto value) { return std::memcpy(to, &value, sizeof value), true; };
  if (dtype == DType::kFloat64) return put(number.real);
  if (dtype == DType::kFloat32) return std::abs(number.real) <= FLT_MAX && put(float(number.real));
  return dtype == DType::kInt64 ? !number.is_float && put(number.integer) : put(number.real != 0);
}

struct Calculation : Kernel {
  struct Operand {
    int place = kNone;  // among the kernel's operands, unless it is a constant
    DType dtype = DType::kBool;
    Plain constant;

    Plain value(char* const* data) const { return place == kNone ? constant : load(data[place], dtype); }
  };

  int function;
  DType dtype;
  Operand first, last;

  bool run(char* const* data, char*) const noexcept override {
    using namespace arithmetic;
    const Plain a = first.value(data);
    if (function == kItem || function == kConvert || function == kCast) return a.is_small() && store(data[0], dtype, a);
    const Plain b = last.value(data);
    if (!a.is_small() || !b.is_small()) return false;
    const std::optional<Plain> result = a.is_float || b.is_float ? plainly<Plain>(function, a.real, b.real)
                                                                 : plainly<Plain>(function, a.integer, b.integer);
    return result && store(data[0], dtype, *result);
  }
};

struct Comparison : Kernel {
  DType dtype;
  Index expected;

  bool run(char* const* data, char*) const noexcept override {
    const Plain seen = load(data[0], dtype);
    return !seen.is_float && seen.integer == expected && expected != kBigInt;
  }
};

// The kernel for an instruction, or null. It lists the kernel's `operands`.
inline std::unique_ptr<Kernel> prepare(const Program& program, const Plan& plan, const Instruction& instruction,
                                       std::vector<WindowId>& operands) {
  const auto is_number = [&](WindowId id) { return can_hold_a_number(program.windows[id]); };
  const auto dtype_of = [&](WindowId id) { return *program.windows[id].type.dtype; };
  if (const auto* check = std::get_if<Check>(&instruction.what); check && is_number(check->window)) {
    auto kernel = std::make_unique<Comparison>();
    kernel->dtype = dtype_of(check->window), kernel->expected = check->expected;
    operands = {check->window};
    return kernel;
  }
  const auto* arithmetic = std::get_if<Arithmetic>(&instruction.what);
  if (!arithmetic || arithmetic->operands.size() > 2) return nullptr;
  if (!std::all_of(instruction.touched.begin(), instruction.touched.end(), is_number)) return nullptr;
  operands = {arithmetic->out};
  const auto operand = [&](const Arithmetic::Operand& given) -> Calculation::Operand {
    if (given.kind == Arithmetic::Operand::kSize) return {.constant = plan.sizes[given.id]};
    if (given.kind == Arithmetic::Operand::kConstant) {
      return {.constant = std::visit([](auto each) { return Plain(each); }, given.constant)};
    }
    operands.push_back(given.id);
    return {int(operands.size()) - 1, dtype_of(given.id), {}};
  };
  auto kernel = std::make_unique<Calculation>();
  kernel->function = arithmetic->function, kernel->dtype = dtype_of(arithmetic->out);
  kernel->first = operand(arithmetic->operands.front());
  kernel->last = arithmetic->operands.size() == 1 ? kernel->first : operand(arithmetic->operands.back());
  return kernel;
}

}  // namespace fastexec::numbers
