// Kernels that work on each line of their operands, which is the last dimension. An operand has the input's sizes,
// or size 1 there if it is a statistic of the line.
//
// Short or strided lines are transposed, so that each lane of a vector has a line of its own ("across"). To the
// arithmetic, that is one line of vectors whose lanes are not combined at the end.

#pragma once

#include "common/staging.h"

namespace fastexec::lines {

constexpr int kMostLineOperands = 7;

template <typename T>
struct Line {
  using V = Vec<T>;

  Index length;  // in the operand
  Index step;    // from one vector to the next, in elements
  Index body;    // where the last vector starts
  Index tail;    // the elements in it
  bool is_across;
  T parameter;

  // Returns visit(load, store) for one vector. Those two take the start of a line.
  FASTEXEC_INLINE auto whole(Index at, auto visit) const {
    return visit([at](const T* from) { return load(from + at); }, [at](T* to, V value) { store(to + at, value); });
  }

  FASTEXEC_INLINE auto last(auto visit) const {
    const Index at = body, count = tail;
    return visit([=](const T* from) { return count == kLanes<T> ? load(from + at) : load(from + at, count); },
                 [=](T* to, V value) { count == kLanes<T> ? store(to + at, value) : store(to + at, value, count); });
  }

  FASTEXEC_INLINE void each(auto visit) const {
    for (Index at = 0; at < body; at += step) whole(at, visit);
    last(visit);
  }

  // Joins what term(load, store) gives for each vector. Each lane of the result has its line's total.
  FASTEXEC_INLINE V reduce(T neutral, auto term, auto join) const {
    V even = first_lanes<T>(tail) ? last(term) : splat(neutral), odd = splat(neutral);
    Index at = 0;
    for (; at + step < body; at += 2 * step)
      even = join(even, whole(at, term)), odd = join(odd, whole(at + step, term));
    return joined(join(even, at < body ? join(odd, whole(at, term)) : odd), join);
  }

  FASTEXEC_INLINE V joined(V lanes, auto join) const { return is_across ? lanes : splat(fold(lanes, join)); }

  FASTEXEC_INLINE V sum(auto term) const {
    return reduce(0, term, [](auto a, auto b) { return a + b; });
  }

  FASTEXEC_INLINE V statistic(const T* from) const { return is_across ? load(from) : splat(read<T>(from)); }
  FASTEXEC_INLINE void set_statistic(T* to, V value) const { is_across ? store(to, value) : write<T>(to, value[0]); }
};

// Where each operand's first line starts, or null if it is left out, and the bytes from there to the next.
struct LineBlock {
  char* starts[kMostLineOperands];
  Index steps[kMostLineOperands], count;
};

// `roles` has a letter for each operand: 'o' for a line that is written, 'i' for one that is read, 's' and 'r' for
// such statistics, and 'p' for positions, which are int64 statistics that the function writes as T. One with a
// capital letter is left out if the request's first int has its bit. The first float is the line's parameter.
template <typename T>
std::unique_ptr<Kernel> prepare_lines(const Request&, const char* roles,
                                      void (*function)(const Line<T>&, const LineBlock&));

// For a class with kRoles and `template <typename T> static void apply(const Line<T>&, T* const* operands)`.
template <typename Function, typename T>
std::unique_ptr<Kernel> prepare_lines(const Request& request) {
  return prepare_lines<T>(request, Function::kRoles,
                          [](const Line<T>& shape, const LineBlock& block) __attribute__((flatten)) {
                            const Line<T> line = shape;  // in registers
                            for (Index at = 0; at < block.count; ++at) {
                              constexpr size_t kCount = sizeof Function::kRoles - 1;
                              T* operands[kCount];
                              FASTEXEC_UNROLL for (size_t k = 0; k < kCount; ++k) {
                                operands[k] = reinterpret_cast<T*>(block.starts[k] + at * block.steps[k]);
                              }
                              Function::apply(line, operands);
                            }
                          });
}

template <typename Function>
std::unique_ptr<Kernel> prepare_floating_lines(const Request& request) {
  const bool is_double = request.operand_count && request.operands[0].dtype == DType::kFloat64;
  return is_double ? prepare_lines<Function, double>(request) : prepare_lines<Function, float>(request);
}

}  // namespace fastexec::lines
