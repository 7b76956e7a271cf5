// A program at one set of sizes: its kernels are chosen and prepared, and its buffers have their places.

#pragma once

#include "program.h"

namespace fastexec {

constexpr Index kAlignment = 64;  // that of torch's allocator, on which the bits of MKL's results depend

// A frame has a slot for each buffer with memory of its own. The first is for the workspace.
struct Place {
  int slot = 0;
  Index offset = 0;  // bytes
};

struct Span {
  Index begin = 0, end = 0;  // bytes

  bool is_empty() const { return begin == end; }
  void cover(Span other) {
    if (!other.is_empty()) *this = is_empty() ? other : Span{std::min(begin, other.begin), std::max(end, other.end)};
  }
};

struct Step {
  enum Kind { kKernel, kAllocate, kFree, kSaveWindow, kSaveGenerators, kOther };
  Kind kind;
  int instruction;
  int first = 0, count = 0;  // a kernel's places, or a buffer, or a window
  const Kernel* kernel = nullptr;
};

struct Plan {
  struct Input {
    int slot;
    bool is_first, is_number, is_written;  // the first that lies in its buffer
    Index offset;                          // bytes into that
    Span used;
  };

  int threads;
  std::vector<Index> sizes;
  std::vector<std::unique_ptr<Kernel>> kernels;  // by signature, and then those of other instructions
  std::vector<Place> buffers, operands;
  std::vector<bool> is_adopted;  // by buffer: its memory is that of a result of the dispatcher
  std::vector<Input> inputs;
  std::vector<std::pair<int, char*>> constants;  // by slot
  std::vector<Step> steps;
  int slots = 1, written_inputs = 0;
  Index workspace_bytes = 0, addresses_offset = 0, scratch_offset = 0, undo_offset = 0, work = 0;
  bool calls_aten = false;

  Index numel(const Window& window) const {
    Index count = 1;
    for (const SizeId id : window.sizes) count *= sizes[id];
    return count;
  }

  Index offset(const Window& window) const { return sizes[window.offset] * window.type.bytes; }

  Span span(const Window& window) const {
    Index last = 0, reach;
    for (size_t dim = 0; dim < window.sizes.size(); ++dim) {
      const Index size = sizes[window.sizes[dim]], stride = sizes[window.strides[dim]];
      if (size == 0) return {};
      require(size > 0 && stride >= 0 && !__builtin_mul_overflow(size - 1, stride, &reach) && reach < 1LL << 52,
              "a window of a program has impossible sizes");
      last += reach;
    }
    require(sizes[window.offset] >= 0 && sizes[window.offset] < 1LL << 52, "a window lies outside its buffer");
    return {offset(window), offset(window) + (last + 1) * window.type.bytes};
  }

  // How many elements the dimensions from `first` on have, if these lie side by side in some order.
  std::optional<Index> dense_count(const Window& window, size_t first = 0) const {
    Index count = 1, extent = 1;
    for (size_t dim = first; dim < window.sizes.size(); ++dim) {
      count *= sizes[window.sizes[dim]];
      extent += (sizes[window.sizes[dim]] - 1) * sizes[window.strides[dim]];
    }
    return count == 0 || count == extent ? std::optional(count) : std::nullopt;
  }

  // Calls `visit(address, bytes)` for each stretch of adjacent elements, from the dimension `dim` inward.
  template <class Visit>
  void for_each_run(const Window& window, char* address, const Visit& visit, size_t dim = 0) const {
    const Index element = window.type.bytes;
    if (const std::optional<Index> count = dense_count(window, dim)) return visit(address, *count * element);
    const Index size = sizes[window.sizes[dim]], stride = sizes[window.strides[dim]];
    for (Index at = 0; at < size; ++at) for_each_run(window, address + at * stride * element, visit, dim + 1);
  }
};

// An expression of two earlier ones, unless it overflows or divides by what is not positive.
inline std::optional<Index> compute(const Expression& expression, const std::vector<Index>& earlier) {
  const Index a = earlier[expression.first], b = earlier[expression.second];
  Index result;
  switch (expression.kind) {
    case Expression::kAdd:
      return __builtin_add_overflow(a, b, &result) ? std::nullopt : std::optional(result);
    case Expression::kMultiply:
      return __builtin_mul_overflow(a, b, &result) ? std::nullopt : std::optional(result);
    case Expression::kMax:
      return std::max(a, b);
    case Expression::kMin:
      return std::min(a, b);
    case Expression::kEqual:
      return a == b;
    case Expression::kLess:
      return a < b;
    default:
      if (b <= 0) return std::nullopt;
      result = a / b - (a % b < 0);
      return expression.kind == Expression::kFloorDivide ? result : a - result * b;
  }
}

// The values of all expressions, if the program was recorded for them. `read` gives those that read an input.
template <class Read>
std::optional<std::vector<Index>> sizes_of(const Program& program, const Read& read) {
  std::vector<Index> sizes;
  sizes.reserve(program.expressions.size());
  for (const Expression& expression : program.expressions) {
    std::optional<Index> size = expression.first;
    if (expression.kind != Expression::kConstant) {
      size = expression.kind >= Expression::kSize ? read(expression) : compute(expression, sizes);
    }
    if (!size) return std::nullopt;
    sizes.push_back(*size);
  }
  const auto holds = [&](SizeId id) { return sizes[id] != 0; };
  if (!std::all_of(program.conditions.begin(), program.conditions.end(), holds)) return std::nullopt;
  return sizes;
}

}  // namespace fastexec
