// A program, as codegen/program.py writes it. Every size in it is a position in its table of expressions.
// Nothing in this folder includes torch or Python: it serves both jitted functions and exported files.

#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/kernel.h"

namespace fastexec {

using SizeId = int;
using WindowId = int;
constexpr int kNone = -1;

// Refuses a program, or its sizes, with a message that is made of these pieces of text.
template <class... Pieces>
[[noreturn, gnu::noinline]] void refuse(const Pieces&... pieces) {
  std::string message;
  (message.append(pieces), ...);
  throw std::runtime_error(message);
}

template <class... Pieces>
void require(bool condition, const Pieces&... pieces) {
  if (!condition) [[unlikely]]
    refuse(pieces...);
}

// In the order of DType.
constexpr std::string_view kDTypeNames[] = {"bool",    "int64", "float32", "float64", "bfloat16",
                                            "float16", "int32", "int16",   "int8",    "uint8"};

inline std::optional<DType> dtype_named(std::string_view name) {
  const auto found = std::find(std::begin(kDTypeNames), std::end(kDTypeNames), name);
  return found == std::end(kDTypeNames) ? std::nullopt : std::optional(DType(found - kDTypeNames));
}

// The operands are earlier expressions, or for the last three an input and a dimension.
struct Expression {
  enum Kind { kConstant, kAdd, kMultiply, kFloorDivide, kModulo, kMax, kMin, kEqual, kLess, kSize, kStride, kNumber };
  Kind kind;
  Index first, second;
};

// Where memory lies, as the numbers of a c10::Device. An exported file has only the host's.
struct Device {
  int8_t type = 0, index = -1;

  bool is_host() const { return type == 0; }
};

struct Buffer {
  SizeId nbytes;
  Device device;
  // Whether it is on a device, or used together with one. A copy to or from a device may outlast its instruction, and
  // holds on to its operands' storages for that long. So such a buffer never lies in the workspace, nor does a custom
  // op's.
  bool meets_device = false;
  std::optional<std::span<char>> constant;  // its content, which the runtime keeps alive
  int input = kNone;                        // the first input that lies in it
  bool is_output = false, is_written = false;
  bool is_journalled = false;       // Undo instructions take back its writes
  int version = 0;                  // after all bumps
  int first = kNone, last = kNone;  // the instructions that touch it
  // Set while only the dispatcher sees it, and by this one window, so that its real layout does not matter.
  WindowId only_window = kNone;
};

struct ElementType {
  std::optional<DType> dtype;  // if the kernels have it
  int bytes;
  int torch_code = kNone;  // its c10::ScalarType, where torch is present
};

struct Window {
  int buffer;
  ElementType type;
  bool is_number, is_conj, is_neg;
  SizeId offset;
  std::vector<SizeId> sizes, strides;
  Device device = {};  // that of its buffer

  // Whether its values are the conjugates or the negatives of what its memory holds. Only the dispatcher can read it.
  bool is_lazy() const { return is_conj || is_neg; }
};

// A call of one of torch's operators. The runtime keeps the operator and its arguments in a table of its own.
struct AtenCall {
  int entry;                      // in that table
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

using Number = std::variant<bool, Index, double>;

struct Arithmetic {
  struct Operand {
    enum Kind { kConstant, kSize, kWindow };
    Kind kind;
    int id = kNone;  // of a size or a window
    Number constant;
  };

  int function;
  WindowId out;
  std::vector<Operand> operands;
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
  bool is_custom_op = false;  // which may have any effect, and keep its operands
};

struct Program {
  std::vector<Expression> expressions;
  std::vector<SizeId> conditions;  // on the sizes, for which it was recorded
  std::vector<Buffer> buffers;
  std::vector<Window> windows;
  std::vector<WindowId> inputs, outputs;
  std::vector<Signature> signatures;
  std::vector<Instruction> instructions;
  std::vector<int> bumps;      // among the instructions
  std::vector<int> undos;      // likewise
  int commit = kNone;          // an error before it restarts the call
  int end_of_undoing = kNone;  // the last check or commit
  int first_effect = 0;        // what comes before it may be run again
  bool uses_devices = false;
  std::vector<SizeId> symbols;  // the expressions that read an input
};

}  // namespace fastexec
