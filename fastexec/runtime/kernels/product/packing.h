// The copies before and after the tiles of a product. S is the type in which a matrix is stored.

#pragma once

#include "arch/quads.h"
#include "product/product.h"

namespace fastexec::products {

template <typename S>
void pack_rows(Wide<S>* to, Index to_stride, const char* source, const Matrix& matrix, Index rows, Index columns) {
  using T = Wide<S>;
  const S* from = reinterpret_cast<const S*>(source);
  const Index row_stride = matrix.row_stride, column_stride = matrix.column_stride;
  if (column_stride == 1) {
    for (Index row = 0; row < rows; ++row, to += to_stride, from += row_stride) {
      Index column = 0;
      for (; column + kLanes<T> <= columns; column += kLanes<T>) store(to + column, load_wide(from + column));
      if (column < columns) store(to + column, load_wide(from + column, columns - column));
    }
    return;
  }
  if constexpr (kQuads<T> > 0) {
    if (row_stride == 1 && rows >= 4) {
      for (Index column = 0; column < columns; column += kLanes<T>) {
        const S* starts[kLanes<T>];
        FASTEXEC_UNROLL for (Index lane = 0; lane < kLanes<T>; ++lane) {
          starts[lane] = from + std::min(column + lane, columns - 1) * column_stride;
        }
        for (Index next = 0; next < rows; next += 4) {
          const Index row = std::min(next, rows - 4);
          Vec<T> square[4];
          FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) {
            square[i] = gather_quads<S>([&](Index quad) { return starts[4 * quad + i] + row; });
          }
          transpose_quads(square);
          FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) store(to + (row + i) * to_stride + column, square[i]);
        }
      }
      return;
    }
  }
  for (Index row = 0; row < rows; ++row, to += to_stride, from += row_stride) {
    for (Index column = 0; column < columns; ++column) to[column] = read_wide(from + column * column_stride);
  }
}

// Each quad of a vector gets four steps along another row, and zeros past its end. The rows must be contiguous.
template <typename S>
void pack_quads(float* to, Index to_stride, const char* source, const Matrix& matrix, Index rows, Index depth) {
  constexpr Index height = kQuads<float>;
  for (Index row = 0; row < rows; row += height, to += height * to_stride) {
    const S* starts[height];
    FASTEXEC_UNROLL for (Index i = 0; i < height; ++i) {
      starts[i] = reinterpret_cast<const S*>(source) + std::min(row + i, rows - 1) * matrix.row_stride;
    }
    Index k = 0;
    for (; k + kLanes<float> <= depth; k += kLanes<float>) {
      Vec<float> square[height];
      FASTEXEC_UNROLL for (Index i = 0; i < height; ++i) square[i] = load_wide(starts[i] + k);
      transpose_whole_quads(square);
      FASTEXEC_UNROLL for (Index i = 0; i < height; ++i) store(to + (k + 4 * i) * height, square[i]);
    }
    for (; k + 4 <= depth; k += 4) store(to + k * height, gather_quads<S>([&](Index i) { return starts[i] + k; }));
    if (k == depth) continue;
    store(to + k * height, Vec<float>{});
    for (Index i = 0; i < height; ++i) {
      for (Index lane = 0; k + lane < depth; ++lane) to[k * height + 4 * i + lane] = read_wide(starts[i] + k + lane);
    }
  }
}

template <typename S>
void finish(const Problem& problem, char* target, const char* source, const Wide<S>* sums, Index stride, Index rows,
            Index columns) {
  using T = Wide<S>;
  const T alpha = problem.alpha, beta = problem.beta;
  const bool has_bias = problem.beta != 0;
  const Index out_step = problem.out.column_stride, bias_step = problem.bias.column_stride;
  const Index whole = out_step == 1 && bias_step <= 1 ? columns / kLanes<T> * kLanes<T> : 0;
  for (Index row = 0; row < rows; ++row, sums += stride) {
    S* out = reinterpret_cast<S*>(target) + row * problem.out.row_stride;
    const S* bias = has_bias ? reinterpret_cast<const S*>(source) + row * problem.bias.row_stride : nullptr;
    for (Index column = 0; column < whole; column += kLanes<T>) {
      Vec<T> value = load(sums + column) * alpha;
      if (has_bias) value += (bias_step ? load_wide(bias + column) : splat(read_wide(bias))) * beta;
      store_narrow(out + column, value);
    }
    for (Index column = whole; column < columns; ++column) {
      const T value = sums[column] * alpha;
      write_narrow(out + column * out_step, has_bias ? value + read_wide(bias + column * bias_step) * beta : value);
    }
  }
}

}  // namespace fastexec::products
