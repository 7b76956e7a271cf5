// Kernels that work on each line of their operands, which is the last dimension. An operand has the input's sizes,
// or size 1 there if it is a statistic of the line.
//
// Short or strided lines are transposed, so that each lane of a vector has a line of its own ("across"). To the
// arithmetic, that is one longer line whose lanes are not combined at the end.

#pragma once

#include "staging.h"

namespace fastexec {

constexpr int kMostLineOperands = 8;

template <typename T>
struct Line {
  using V = Vec<T>;

  Index length;      // in the operand
  Index body, tail;  // elements before the last vector, and in it
  bool is_across;
  bool is_given[kMostLineOperands];
  T parameter;

  // Calls visit(load, store) for each vector. Those two take the start of a line.
  template <typename Visit>
  FASTEXEC_INLINE void each(Visit visit) const {
    for (Index at = 0, end = body; at < end; at += kLanes<T>) whole(at, visit);
    last(visit);
  }

  template <typename Visit>
  FASTEXEC_INLINE auto whole(Index at, Visit visit) const {
    return visit([at](const T* from) { return load(from + at); }, [at](T* to, V value) { store(to + at, value); });
  }

  template <typename Visit>
  FASTEXEC_INLINE auto last(Visit visit) const {
    const Index at = body, count = tail;
    return visit([=](const T* from) { return count == kLanes<T> ? load(from + at) : load(from + at, count); },
                 [=](T* to, V value) { count == kLanes<T> ? store(to + at, value) : store(to + at, value, count); });
  }

  // Joins what term(load, store) gives for each vector. Each lane of the result has its line's total.
  template <typename Term, typename Join>
  FASTEXEC_INLINE V reduce(T neutral, Term term, Join join) const {
    V total = first_lanes<T>(tail) ? last(term) : splat(neutral);
    Index at = 0;
    const Index end = body;
    if (end >= 4 * kLanes<T>) {
      V others[3] = {splat(neutral), splat(neutral), splat(neutral)};
      for (; at + 4 * kLanes<T> <= end; at += 4 * kLanes<T>) {
        FASTEXEC_UNROLL for (int k = 0; k < 3; ++k) others[k] = join(others[k], whole(at + k * kLanes<T>, term));
        total = join(total, whole(at + 3 * kLanes<T>, term));
      }
      total = join(join(total, others[0]), join(others[1], others[2]));
    }
    for (; at < end; at += kLanes<T>) total = join(total, whole(at, term));
    return joined(total, join);
  }

  template <typename Join>
  FASTEXEC_INLINE V joined(V lanes, Join join) const {
    return is_across ? lanes : splat(fold(lanes, join));
  }

  template <typename Term>
  FASTEXEC_INLINE V sum(Term term) const {
    return reduce(0, term, [](auto a, auto b) { return a + b; });
  }

  T* optional(T* const* operands, int slot) const { return is_given[slot] ? operands[slot] : nullptr; }
  FASTEXEC_INLINE V statistic(const T* from) const { return is_across ? load(from) : splat(read<T>(from)); }
  FASTEXEC_INLINE void set_statistic(T* to, V value) const { is_across ? store(to, value) : write<T>(to, value[0]); }
};

template <typename T>
using LineFunction = void (*)(const Line<T>&, T* const* operands);

// `roles` has a letter for each operand: 'o' for a line that is written, 'i' for one that is read, 's' and 'r' for
// such statistics, and 'p' for positions, which are int64 statistics that the function writes as T. One with a
// capital letter is left out if the request's first int has its bit. The first float is the line's parameter.
template <typename T>
std::unique_ptr<Kernel> prepare_lines(const Request&, const char* roles, LineFunction<T>, Index work_per_element);

// For a class with kRoles, kWork and `template <typename T> static void apply`.
template <typename Function>
std::unique_ptr<Kernel> prepare_floating_lines(const Request& request) {
  if (request.operand_count && request.operands[request.operand_count - 1].dtype == DType::kFloat64) {
    return prepare_lines<double>(request, Function::kRoles, Function::template apply<double>, Function::kWork);
  }
  return prepare_lines<float>(request, Function::kRoles, Function::template apply<float>, Function::kWork);
}

}  // namespace fastexec
