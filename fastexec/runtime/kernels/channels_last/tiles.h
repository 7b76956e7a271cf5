// The inner loop of the kernels for images whose channels come last. The lanes of a vector run along the filters.

#pragma once

#include <span>

#include "arch/registers.h"
#include "product/product.h"

namespace fastexec::channels_last {

using Floats = Vec<float>;
constexpr Index kWidth = kLanes<float>;

// A tile of sums fills the registers. A *panel* is the filters that are side by side in one.
constexpr Index kTileRows = 6, kPanelVectors = kRegisters == 32 ? 4 : 2, kPanel = kPanelVectors * kWidth;

// The length of each of the fewest equal pieces that are at most `most` long.
constexpr Index even_piece(Index length, Index most) { return ceil_div(length, ceil_div(length, most)); }

// out = clamp(sum * scale + shift + residual), for `filters` adjacent filters. NaN stays NaN.
struct Ending {
  const float *scales, *shifts;
  float* out;
  const float* residual;  // null, or laid out as `out` is
  float lowest, highest;
  Index filters;

  // The sums are those of the filters from `filter` on, for the pixel that is `place` elements into the output.
  FASTEXEC_INLINE void write_vector(Index place, Index filter, Floats sums) const {
    const Floats values = scaled(filter, sums);
    store(out + place + filter, clamped(residual ? values + load(residual + place + filter) : values));
  }

  // The same for a vector that may reach beyond the last filter.
  FASTEXEC_INLINE void write_rest(Index place, Index filter, Floats sums) const {
    const Index count = std::min(kWidth, filters - filter);
    const Floats values = scaled(filter, sums);
    store(out + place + filter, clamped(residual ? values + load(residual + place + filter, count) : values), count);
  }

  FASTEXEC_INLINE Floats scaled(Index filter, Floats sums) const {
    return multiply_add(sums, load(scales + filter), load(shifts + filter));
  }

  FASTEXEC_INLINE Floats clamped(Floats values) const {
    const Floats low = splat(lowest), high = splat(highest);
    values = low > values ? low : values;
    return high < values ? high : values;
  }
};

// A stretch of the depth, that begins so far into a row of a, and into b. In a packed b that counts rows.
struct Run {
  Index a, b, length;
};

// For each row r: sums[sum_rows[r] + lane] = the sum over the steps k of all runs of a[a_rows[r] + k] * b[k][lane].
// Tables say where the rows are, so that they can be any pixels of an image, or any of its channels.
struct Sweep {
  Index rows, vectors;
  const float* a;
  const Index* a_rows;
  const float* b;
  std::span<const Run> runs;
  float* sums;
  const Index* sum_rows;
  bool adds = false;               // to what `sums` holds
  const Ending* ending = nullptr;  // if there is one, the sums go through it, and `sum_rows` has their places
  const void* ahead = nullptr;     // what is prefetched meanwhile, as much of it as b has
  // If b is a packed panel, its rows are adjacent, and so are the elements of a. Else both have a stride.
  bool is_packed = true;
  Index a_step = 0, b_step = 0;
};

void sweep(const Sweep& sweep);

}  // namespace fastexec::channels_last
