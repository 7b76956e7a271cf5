// Nested loops over operands that each have strides of their own.

#pragma once

#include <algorithm>
#include <array>

#include "kernel.h"

namespace fastexec {

// Eager gives no less than 32,768 elements to a thread.
constexpr Index kWorkForThreads = 1 << 16;

inline Index byte_stride(const Layout& layout, int dim) { return layout.strides[dim] * size_of(layout.dtype); }

inline bool same_sizes(const Layout& first, const Layout& second) {
  return std::equal(first.sizes, first.sizes + first.rank, second.sizes, second.sizes + second.rank);
}

template <int Operands>
struct Nest {
  using Offsets = std::array<Index, Operands>;  // in bytes
  struct Axis {
    Index size;
    Offsets strides;
  };

  int rank = 0;
  Index count = 1;
  Axis axes[kMostDimensions];  // from the innermost outward

  // Adds a loop around those that it has.
  void add(Index size, const Offsets& strides) {
    count *= size;
    if (size != 1) axes[rank++] = {size, strides};
  }

  // Puts the loops in the order in which one operand lies in memory.
  void follow(int operand) {
    for (int next = 1; next < rank; ++next) {
      for (int at = next; at > 0 && axes[at].strides[operand] < axes[at - 1].strides[operand]; --at) {
        std::swap(axes[at], axes[at - 1]);
      }
    }
  }

  // Joins the loops that continue each other. This comes last, and leaves at least one.
  void join() {
    if (rank == 0) axes[rank++] = {1, {}};
    int last = 0;
    for (int next = 1; next < rank; ++next) {
      bool continues = true;
      for (int k = 0; k < Operands; ++k) continues &= axes[next].strides[k] == axes[last].strides[k] * axes[last].size;
      if (continues) {
        axes[last].size *= axes[next].size;
      } else {
        axes[++last] = axes[next];
      }
    }
    rank = last + 1;
  }

  // After `join`. Returns its size.
  Index remove_innermost() {
    const Index size = axes[0].size;
    count /= size;
    std::copy(axes + 1, axes + rank--, axes);
    join();
    return size;
  }

  // Calls visit(offsets, length) for each run of the innermost loop that lies in iterations [begin, end).
  template <typename Visit>
  void runs(Index begin, Index end, Visit visit) const {
    if (begin >= end) return;
    Offsets offsets{};
    Index at[kMostDimensions] = {};
    const auto advance = [&](int axis, Index steps) {
      at[axis] += steps;
      for (int k = 0; k < Operands; ++k) offsets[k] += steps * axes[axis].strides[k];
    };
    for (Index axis = 0, rest = begin; rest; rest /= axes[axis++].size) advance(axis, rest % axes[axis].size);
    while (true) {
      const Index length = std::min(axes[0].size - at[0], end - begin);
      visit(offsets, length);
      if ((begin += length) == end) return;
      int axis = 0;
      do advance(axis, -at[axis]), ++axis;
      while (at[axis] + 1 == axes[axis].size);
      advance(axis, 1);
    }
  }
};

}  // namespace fastexec
