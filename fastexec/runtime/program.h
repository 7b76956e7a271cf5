// A program, as codegen/program.py writes it. Every size in it is a position in its table of expressions.

#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "kernels/kernel.h"

namespace fastexec {

using SizeId = int;
using WindowId = int;
constexpr int kNone = -1;

// The operands are earlier expressions, or for the last three an input and a dimension.
struct Expression {
  enum Kind { kConstant, kAdd, kMultiply, kFloorDivide, kModulo, kMax, kMin, kEqual, kLess, kSize, kStride, kNumber };
  Kind kind;
  Index first, second;
};

struct Buffer {
  SizeId nbytes;
  at::Tensor constant;
  int input = kNone;  // the first input that lies in it
  bool is_output = false, is_written = false;
  bool is_journalled = false;       // Undo instructions take back its writes
  int version = 0;                  // after all bumps
  int first = kNone, last = kNone;  // the instructions that touch it
  // Set while only the dispatcher sees it, and by this one window, so that its real layout does not matter.
  WindowId only_window = kNone;
};

inline constexpr c10::DispatchKeySet kLazyKeys({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});

struct Window {
  int buffer;
  c10::ScalarType dtype;
  bool is_number;
  SizeId offset;
  std::vector<SizeId> sizes, strides;
  c10::DispatchKeySet keys;  // of its tensor: the CPU's, and those of a lazy one

  // Whether its values are the conjugates or the negatives of what its memory holds. Only the dispatcher can read it.
  bool is_lazy() const { return keys.has_any(kLazyKeys); }
};

struct Argument {
  enum Kind { kConstant, kSize, kNumber, kTensor, kWrapped, kList };
  Kind kind = kConstant;
  c10::IValue constant;
  int id = kNone;               // of a size or a window
  std::vector<Argument> items;  // of a list, or the one number that is wrapped in a tensor
  c10::TypePtr item_type;
};

struct AtenCall {
  c10::OperatorHandle op;
  std::vector<Argument> arguments;
  std::vector<WindowId> results;  // kNone for one that is absent, or is an argument
  std::vector<WindowId> operands;
};

// All that decides how a kernel is prepared. The layers of a model share one.
struct Signature {
  Prepare prepare;
  std::vector<WindowId> operands;
  std::vector<SizeId> ints;
  std::vector<double> floats;
};

struct KernelCall {
  int signature;
  std::vector<WindowId> operands;
  std::optional<AtenCall> otherwise;
};

struct Arithmetic {
  int function;
  WindowId out;
  std::vector<Argument> operands;
};

struct Check {
  WindowId window;
  Index expected, label;
};

struct Commit {};

struct Undo {
  AtenCall call;
};

struct Bump {
  int buffer, times;
};

struct Instruction {
  std::variant<Bump, Check, Commit, Undo, Arithmetic, KernelCall, AtenCall> what;
  std::vector<WindowId> touched, written;
  bool is_random = false;
};

struct Plan;

struct Program {
  std::vector<Expression> expressions;
  std::vector<SizeId> conditions;  // on the sizes, for which it was recorded
  std::vector<Buffer> buffers;
  std::vector<Window> windows;
  std::vector<WindowId> inputs, outputs;
  std::vector<Signature> signatures;
  std::vector<Instruction> instructions;
  std::vector<at::Generator> generators;
  std::vector<int> bumps;       // among the instructions
  std::vector<int> undos;       // likewise
  int commit = kNone;           // an error before it restarts the call
  int end_of_undoing = kNone;   // the last check or commit
  int first_effect = 0;         // what comes before it may be run again
  std::vector<SizeId> symbols;  // the expressions that read an input
  // By a hash of the symbols' values. These three change only under the GIL.
  std::unordered_map<uint64_t, std::shared_ptr<const Plan>> plans;
  std::shared_ptr<const Plan> latest;
  Index calls = 0;
};

}  // namespace fastexec
