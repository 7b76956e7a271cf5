// Brings the elements of strided operands into the chain kernel's registers, and takes results back.

#include <algorithm>
#include <utility>

#include "chain/chain.h"

namespace fastexec::chain {
namespace {

template <typename T>
void gather_one(char* packed, char* strided, const Index*, Index, Index) {
  write(packed, splat(read<T>(strided)));
}

template <typename T>
void scatter_one(char* packed, char* strided, const Index*, Index, Index) {
  write(strided, read<T>(packed));
}

template <typename T>
void gather_rows(char* packed, char* strided, const Index* strides, Index width, Index rows) {
  const Index whole = width / kLanes<T> * kLanes<T>, step = strides[1];
  T* to = reinterpret_cast<T*>(packed);
  for (; rows > 0; --rows, to += width, strided += step) {
    const T* from = reinterpret_cast<const T*>(strided);
    for (Index at = 0; at < whole; at += kLanes<T>) store(to + at, load(from + at));
    if (whole < width) store(to + whole, load(from + whole, width - whole));
  }
}

template <typename T>
void gather_repeats(char* packed, char* strided, const Index* strides, Index width, Index rows) {
  const Index step = strides[1];
  T* to = reinterpret_cast<T*>(packed);
  for (; rows > 0; --rows, to += width, strided += step) {
    const Vec<T> value = splat(read<T>(strided));
    for (Index at = 0; at < width; at += kLanes<T>) store(to + at, value);
  }
}

template <typename T>
FASTEXEC_INLINE void copy_line(char* to, Index to_step, const char* from, Index from_step, Index count) {
  _Pragma("GCC unroll 4") for (; count > 0; --count, to += to_step, from += from_step) write(to, read<T>(from));
}

// The inner loop follows the operand in memory, unless that is too short.
template <typename T, bool Gathers>
FASTEXEC_INLINE void move_elements(char* packed, char* strided, const Index* strides, Index pitch, Index width,
                                   Index rows) {
  Index near = sizeof(T), far = pitch * sizeof(T), inner = strides[0], outer = strides[1];
  if (width < std::min<Index>(rows, 8) || (outer == sizeof(T) && rows >= 8)) {
    std::swap(near, far), std::swap(inner, outer), std::swap(width, rows);
  }
  for (; rows > 0; --rows, packed += far, strided += outer) {
    Gathers ? copy_line<T>(packed, near, strided, inner, width) : copy_line<T>(strided, inner, packed, near, width);
  }
}

template <typename T>
void gather_elements(char* packed, char* strided, const Index* strides, Index width, Index rows) {
  store(reinterpret_cast<T*>(packed) + width * rows, Vec<T>{});  // stale padding might be slow to compute on
  move_elements<T, true>(packed, strided, strides, width, width, rows);
}

// Puts each vector together in a register. A load would have to wait for the stores of single elements.
template <typename T>
void gather_line(char* packed, char* strided, const Index* strides, Index width, Index rows) {
  if (rows > 1) return gather_elements<T>(packed, strided, strides, width, rows);
  const Index step = strides[0];
  [&]<size_t... Lane>(std::index_sequence<Lane...>) __attribute__((always_inline)) {
    for (; width >= kLanes<T>; width -= kLanes<T>, packed += kVectorBytes, strided += kLanes<T> * step) {
      write(packed, Vec<T>{read<T>(strided + Lane * step)...});
    }
    if (width) write(packed, Vec<T>{(Index{Lane} < width ? read<T>(strided + Lane * step) : T{})...});
  }(std::make_index_sequence<kLanes<T>>{});
}

template <typename T>
void scatter_elements(char* packed, char* strided, const Index* strides, Index width, Index rows) {
  move_elements<T, false>(packed, strided, strides, width, width, rows);
}

template <typename T>
void scatter_rows(char* packed, char* strided, const Index* strides, Index width, Index rows) {
  if (width < kLanes<T> && rows > 1) return scatter_elements<T>(packed, strided, strides, width, rows);
  const Index last = width - kLanes<T>, step = strides[1];
  const T* from = reinterpret_cast<const T*>(packed);
  if (last < 0) return store(reinterpret_cast<T*>(strided), load(from), width);
  for (; rows > 0; --rows, from += width, strided += step) {
    T* to = reinterpret_cast<T*>(strided);
    for (Index at = 0; at < last; at += kLanes<T>) store(to + at, load(from + at));
    store(to + last, load(from + last));
  }
}

using Four = Vec<uint32_t, 16>;

template <int From>
FASTEXEC_INLINE Four interleaved(Four a, Four b) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, From, From + 4, From + 1, From + 5);
#else
  return __builtin_shuffle(a, b, Four{From, From + 4, From + 1, From + 5});
#endif
}

// For an operand whose columns are contiguous, in squares of four by four.
template <bool Gathers>
void move_transposed(char* packed, char* strided, const Index* strides, Index width, Index rows) {
  const Index whole_width = width / 4 * 4, whole_rows = rows / 4 * 4, step = strides[0];
  const Index from_step = Gathers ? step : width * 4, to_step = Gathers ? width * 4 : step;
  if (Gathers) store(reinterpret_cast<uint32_t*>(packed) + width * rows, Vec<uint32_t>{});
  for (Index column = 0; column < whole_width; column += 4) {
    for (Index row = 0; row < whole_rows; row += 4) {
      char *to = packed + (row * width + column) * 4, *from = strided + column * step + row * 4;
      if (!Gathers) std::swap(to, from);
      Four lines[4];
      FASTEXEC_UNROLL for (int line = 0; line < 4; ++line) lines[line] = read<Four>(from + line * from_step);
      FASTEXEC_UNROLL for (int round = 0; round < 2; ++round) {
        const Four a = lines[0], b = lines[1], c = lines[2], d = lines[3];
        lines[0] = interleaved<0>(a, c), lines[1] = interleaved<2>(a, c);
        lines[2] = interleaved<0>(b, d), lines[3] = interleaved<2>(b, d);
      }
      FASTEXEC_UNROLL for (int line = 0; line < 4; ++line) write(to + line * to_step, lines[line]);
    }
  }
  const auto edge = [&](Index row, Index column, Index edge_width, Index edge_rows) {
    move_elements<uint32_t, Gathers>(packed + (row * width + column) * 4, strided + column * step + row * 4, strides,
                                     width, edge_width, edge_rows);
  };
  edge(0, whole_width, width - whole_width, rows);
  edge(whole_rows, 0, whole_width, rows - whole_rows);
}

template <typename Visit>
Move for_size(Index bytes, Visit visit) {
  return bytes == 1   ? visit(uint8_t{})
         : bytes == 2 ? visit(uint16_t{})
         : bytes == 4 ? visit(uint32_t{})
                      : visit(uint64_t{});
}

}  // namespace

Move find_gather(Index element_bytes, const Index* strides, Index numel) {
  return for_size(element_bytes, [&]<typename T>(T) -> Move {
    if (strides[0] == 0) return numel <= kLanes<T> && strides[1] == 0 ? gather_one<T> : gather_repeats<T>;
    if (strides[0] == element_bytes) return gather_rows<T>;
    if (element_bytes == 4 && strides[1] == 4) return move_transposed<true>;
    if constexpr (sizeof(T) >= 4) return gather_line<T>;
    return gather_elements<T>;
  });
}

Move find_scatter(Index element_bytes, const Index* strides, Index numel) {
  return for_size(element_bytes, [&]<typename T>(T) -> Move {
    if (numel == 1) return scatter_one<T>;
    if (strides[0] == element_bytes) return scatter_rows<T>;
    return element_bytes == 4 && strides[1] == 4 ? move_transposed<false> : scatter_elements<T>;
  });
}

}  // namespace fastexec::chain
