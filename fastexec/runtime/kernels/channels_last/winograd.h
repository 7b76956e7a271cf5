// Winograd's method for 3 x 3 filters with a stride of 1, which makes a *square* of outputs from fewer products.
//
// The pixels under a square, and each filter, are turned into *terms*. Each term is a matrix product over the channels,
// and the sums are turned into the outputs. Each of these transforms is one function of a line, applied down and
// across.
//
// The terms are differences, in which an infinity would become NaN. So if a result is not finite, the direct method
// runs.

#pragma once

#include <array>
#include <utility>

#include "channels_last/geometry.h"

namespace fastexec::channels_last {

template <size_t Count>
using Line = std::array<Floats, Count>;

FASTEXEC_INLINE Floats plus(Floats base, float factor, Floats other) {
  return multiply_add(splat(factor), other, base);
}

// F(2 x 2, 3 x 3): 4 products an output in place of 9. It is as accurate as the direct method, and no output depends on
// a pixel that is outside its filter.
struct SmallSquares {
  static constexpr Index kOutputs = 2, kSide = 4;

  static FASTEXEC_INLINE Line<4> pixel_terms(Line<4> d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }

  static FASTEXEC_INLINE Line<4> weight_terms(Line<3> w) {
    const Floats ends = (w[0] + w[2]) * 0.5f;
    return {w[0], plus(ends, 0.5f, w[1]), plus(ends, -0.5f, w[1]), w[2]};
  }

  static FASTEXEC_INLINE Line<2> outputs(Line<4> m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
};

// F(4 x 4, 3 x 3): 2.25 products an output. It evaluates polynomials at 0, ±a, ±b and infinity. Its rounding errors are
// a few times as large, and they are relative to all pixels under the square. So an output that eager makes exactly 0
// may be slightly more, which would change the gradient of a ReLU after it.
struct LargeSquares {
  static constexpr Index kOutputs = 4, kSide = 6;
  // Points whose product is near 1 have less than half the error of the usual 1 and 2.
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
  // What Lagrange's formula divides by at 0, at ±a and at ±b, inverted.
  static constexpr float kAtZero = 1 / (aa * bb), kAtA = 1 / (2 * aa * (aa - bb)), kAtB = 1 / (2 * bb * (bb - aa));

  static FASTEXEC_INLINE Line<6> pixel_terms(Line<6> d) {
    const Floats even_a = plus(d[4], -bb, d[2]), odd_a = plus(d[3], -bb, d[1]);
    const Floats even_b = plus(d[4], -aa, d[2]), odd_b = plus(d[3], -aa, d[1]);
    return {plus(even_a, -aa, plus(d[2], -bb, d[0])),
            plus(even_a, a, odd_a),
            plus(even_a, -a, odd_a),
            plus(even_b, b, odd_b),
            plus(even_b, -b, odd_b),
            plus(plus(d[5], -bb, d[3]), -aa, odd_a)};
  }

  static FASTEXEC_INLINE Line<6> weight_terms(Line<3> w) {
    const Floats even_a = plus(w[0], aa, w[2]) * kAtA, even_b = plus(w[0], bb, w[2]) * kAtB;
    return {w[0] * kAtZero,
            plus(even_a, a * kAtA, w[1]),
            plus(even_a, -a * kAtA, w[1]),
            plus(even_b, b * kAtB, w[1]),
            plus(even_b, -b * kAtB, w[1]),
            w[2]};
  }

  static FASTEXEC_INLINE Line<4> outputs(Line<6> m) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, plus(odd_a * a, b, odd_b), plus(even_a * aa, bb, even_b),
            plus(plus(m[5], aa * a, odd_a), bb * b, odd_b)};
  }

  // The transposes of `outputs` and of `weight_terms`, for the gradient of the weight.
  static FASTEXEC_INLINE Line<6> gradient_terms(Line<4> g) {
    const Floats even_a = plus(g[0], aa, g[2]), odd_a = plus(g[1], aa, g[3]);
    const Floats even_b = plus(g[0], bb, g[2]), odd_b = plus(g[1], bb, g[3]);
    return {g[0], plus(even_a, a, odd_a), plus(even_a, -a, odd_a), plus(even_b, b, odd_b), plus(even_b, -b, odd_b),
            g[3]};
  }

  static FASTEXEC_INLINE Line<3> weight_gradients(Line<6> m) {
    const Floats even_a = (m[1] + m[2]) * kAtA, even_b = (m[3] + m[4]) * kAtB;
    return {plus(even_a + even_b, kAtZero, m[0]), plus((m[1] - m[2]) * (a * kAtA), b * kAtB, m[3] - m[4]),
            plus(plus(m[5], aa, even_a), bb, even_b)};
  }
};

// Applies a function of a line across and then down. It calls get(i, j) row by row, and put(i, j, result) column by
// column.
template <size_t From, size_t To>
FASTEXEC_INLINE void transform(Line<To> (&function)(Line<From>), auto get, auto put) {
  Line<To> rows[From];
  Line<From> line;
  FASTEXEC_UNROLL for (size_t i = 0; i < From; ++i) {
    FASTEXEC_UNROLL for (size_t j = 0; j < From; ++j) line[j] = get(i, j);
    rows[i] = function(line);
  }
  FASTEXEC_UNROLL for (size_t j = 0; j < To; ++j) {
    FASTEXEC_UNROLL for (size_t i = 0; i < From; ++i) line[i] = rows[i][j];
    const Line<To> column = function(line);
    FASTEXEC_UNROLL for (size_t i = 0; i < To; ++i) put(i, j, column[i]);
  }
}

// A pointer that moves on by a fixed step. The terms of a square are numbered column by column, so that one serves.
template <typename T>
struct Cursor {
  T* at;
  Index step;

  FASTEXEC_INLINE T* next() {
    forget_origin(at);
    return std::exchange(at, at + step);
  }
};

// The squares of all images, numbered without gaps.
struct Squares {
  struct Corner {
    Index entry, row, column;
  };

  Index side, rows, columns, count;

  Squares(const Geometry& geometry, Index outputs)
      : side(outputs),
        rows(ceil_div(geometry.down.outputs, side)),
        columns(ceil_div(geometry.across.outputs, side)),
        count(geometry.batch * rows * columns) {}

  static bool suit(const Geometry& geometry) {
    const auto suits = [](const Axis& axis) { return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1; };
    const bool fills_vectors = std::min(geometry.channels, geometry.filters) >= kWidth;
    return suits(geometry.down) && suits(geometry.across) && geometry.groups == 1 && fills_vectors;
  }

  // Calls visit(its place in the range, its first output) for each square.
  FASTEXEC_INLINE void each(Range range, auto visit) const {
    Corner corner{range.begin / columns / rows, range.begin / columns % rows * side, range.begin % columns * side};
    for (Index at = 0; at < range.size(); ++at) {
      visit(at, corner);
      if ((corner.column += side) < columns * side) continue;
      corner.column = 0;
      if ((corner.row += side) == rows * side) corner.row = 0, ++corner.entry;
    }
  }
};

// Makes the terms of the pixels from a corner on, for `channels` channels. Pixels outside the image count as 0.
template <auto& function, Index Side>
__attribute__((noinline)) void transform_pixels(float* to, Index term_step, const float* data, const Image image,
                                                Index rows, Index columns, const Squares::Corner corner,
                                                Index channels) {
  const float* const first = data + image.start_of(corner.entry, corner.row, corner.column);
  const auto each_channel = [&](auto is_inside) __attribute__((always_inline)) {
    each_vector(channels, [&](Index channel) __attribute__((always_inline)) {
      Cursor<const float> lines{first + channel, image.row_step}, pixels{nullptr, image.pixel_step};
      Cursor<float> terms{to + channel, term_step};
      transform(
          function,
          [&](Index i, Index j) __attribute__((always_inline)) {
            if (j == 0) pixels.at = lines.next();
            const float* const pixel = pixels.next();
            return is_inside(i, j) ? load(pixel) : Floats{};
          },
          [&](Index, Index, Floats term) __attribute__((always_inline)) { store(terms.next(), term); });
    });
  };
  if (corner.row >= 0 && corner.column >= 0 && corner.row + Side <= rows && corner.column + Side <= columns) {
    return each_channel([](Index, Index) { return true; });
  }
  uint64_t inside = 0, in_a_row = 0;
  for (Index j = 0; j < Side; ++j) in_a_row |= uint64_t{corner.column + j >= 0 && corner.column + j < columns} << j;
  for (Index i = 0; i < Side; ++i) inside |= corner.row + i >= 0 && corner.row + i < rows ? in_a_row << i * Side : 0;
  each_channel([inside](Index i, Index j) { return inside >> (i * Side + j) & 1; });
}

// An odd number of cache lines keeps the terms of a square out of each other's way in the cache.
constexpr Index term_step_for(Index floats) { return round_up(floats, 16) | 16; }

}  // namespace fastexec::channels_last
