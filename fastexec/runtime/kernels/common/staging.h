// Arithmetic is written once, for contiguous elements of the type that it computes in. Operands of other types and
// strides pass through a block of scratch memory.

#pragma once

#include "arch/vector.h"

namespace fastexec {

// A matrix in an operand, with strides in bytes. In scratch memory each of its rows is padded to whole vectors.
struct Patch {
  Index rows, row_stride, columns, column_stride;
};

template <typename T>
struct Staging {
  void (*fetch)(T* to, const char* from, const Patch&) = nullptr;
  void (*put)(char* to, const T* from, const Patch&) = nullptr;
  bool converts = false;

  Staging() = default;
  explicit Staging(DType stored);          // leaves it empty for a dtype that is not computed in T
  static Staging positions(DType stored);  // int64 results that are counted in T; it cannot fetch

  explicit operator bool() const { return put; }
};

// All ones in the first `count` lanes.
template <typename T>
FASTEXEC_INLINE auto first_lanes(Index count) {
  using Mask = decltype(Vec<T>{} < Vec<T>{});
  Mask lanes;
  FASTEXEC_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
  return lanes < static_cast<std::decay_t<decltype(lanes[0])>>(count);
}

}  // namespace fastexec
