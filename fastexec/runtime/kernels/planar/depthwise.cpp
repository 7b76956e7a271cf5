// Depthwise 3 x 3 filters for "planar_convolution". They do too little with each pixel to repay a copy of it, so they
// read the image where it lies, and mask the lanes that should be padding. The weights stay in registers.

#include "planar/convolution.h"

namespace fastexec::planar {
namespace {

constexpr Index kRows = Depthwise::kRows;

// For a stride of 2, lanes are picked within quads, which is cheaper. Lane i of a vector then has this output.
constexpr int output_in(int lane) { return lane / 4 * 2 + lane % 2 + lane % 4 / 2 * int{kWidth / 2}; }

constexpr int lane_with(int output) {
  int lane = 0;
  while (output_in(lane) != output) ++lane;
  return lane;
}

template <Index Stride>
FASTEXEC_INLINE Floats load_tap(const float* from, Index tap) {
  if constexpr (Stride == 1) return load(from + tap);
  from += tap / 2 * 2;
  if (tap == 1) return products::shuffle_quads<1, 3, 5, 7>(load(from), load(from + kWidth));
  return products::shuffle_quads<0, 2, 4, 6>(load(from), load(from + kWidth));
}

template <Index Stride>
__attribute__((flatten)) void filter_plane(const Problem& problem, const float* plane, const float* zeros,
                                           const float* filter, const Ending ending, const Area area) {
  using Lanes = Vec<int32_t>;
  constexpr Index kInputRows = (kRows - 1) * Stride + 3;
  const Index width = problem.across.outputs, padding = problem.across.padding, out_step = problem.out.row_step;
  const int32_t inputs = problem.across.inputs;
  Lanes firsts;  // by lane, the column of its first tap, counted from that of the vector
  FASTEXEC_UNROLL for (int lane = 0; lane < kWidth; ++lane) firsts[lane] = Stride == 1 ? lane : 2 * output_in(lane);
  Floats weights[9];
  FASTEXEC_UNROLL for (Index tap = 0; tap < 9; ++tap) weights[tap] = splat(read<float>(filter + tap));

  for (Index next = area.row, end = area.row + area.rows; next < end; next += kRows) {
    const Index row = std::min(next, end - kRows);
    const float* lines[kInputRows];
    FASTEXEC_UNROLL for (Index i = 0; i < kInputRows; ++i) {
      const Index input = row * Stride - problem.down.padding + i;
      const bool is_inside = (i > 0 || input >= 0) && (i < kInputRows - 1 || input < problem.down.inputs);
      lines[i] = is_inside ? plane + input * problem.x.row_step : zeros;
    }
    const auto strip = [&](Index column, auto is_at_edge, auto is_narrow) {
      const Index start = column * Stride - padding;
      const Lanes columns = firsts + static_cast<int32_t>(start), masks[2] = {columns >= 0, columns + 2 < inputs};
      Floats sums[kRows] = {};
      FASTEXEC_UNROLL for (Index i = 0; i < kInputRows; ++i) {
        FASTEXEC_UNROLL for (Index j = 0; j < 3; ++j) {
          Floats pixels = load_tap<Stride>(lines[i] + start, j);
          if (is_at_edge && j != 1) pixels = (Floats)((Lanes)pixels & masks[j / 2]);
          FASTEXEC_UNROLL for (Index r = 0; r < kRows; ++r) {
            const Index tap = i - r * Stride;
            if (tap >= 0 && tap < 3) sums[r] = multiply_add(pixels, weights[3 * tap + j], sums[r]);
          }
        }
      }
      FASTEXEC_UNROLL for (Index r = 0; r < kRows; ++r) {
        if constexpr (Stride == 2) sums[r] = products::shuffle<lane_with>(sums[r], sums[r]);
        const Index place = (row + r) * out_step + column;
        is_narrow ? ending.write_few(place, sums[r], width) : ending.write_vector(place, sums[r]);
      }
    };
    const std::true_type yes;
    const std::false_type no;
    if (width < kWidth) {
      strip(0, yes, yes);
      continue;
    }
    for (Index next_column = 0; next_column < width; next_column += kWidth) {
      const bool is_inner = next_column > 0 && next_column + kWidth < width;
      is_inner ? strip(next_column, no, no) : strip(std::min(next_column, width - kWidth), yes, no);
    }
  }
}

}  // namespace

bool Depthwise::suits(const Problem& problem) {
  const auto suits = [](const Axis& axis) {
    return axis.taps == 3 && axis.dilation == 1 && axis.stride <= 2 && axis.padding <= 1 && axis.inputs < 1 << 24;
  };
  const bool is_depthwise = problem.channels == 1 && problem.filters == 1;
  return is_depthwise && suits(problem.down) && suits(problem.across) && problem.down.stride == problem.across.stride;
}

Depthwise::Depthwise(const Problem& problem) : zeros_(problem.across.inputs + 2 * kMargin) {}

bool Depthwise::run(const Problem& problem, const char* image, Index start, const float* filter, const Ending& ending,
                    const Area& area) const {
  const Index end = start + (problem.down.inputs - 1) * problem.x.row_step + problem.across.inputs;
  const bool has_margins = start >= problem.across.padding && end + kMargin <= problem.x.span;
  if (!has_margins || area.rows < kRows || area.columns != problem.across.outputs) return false;
  const float *plane = reinterpret_cast<const float*>(image) + start, *zeros = zeros_.data() + kMargin;
  (problem.across.stride == 1 ? filter_plane<1> : filter_plane<2>)(problem, plane, zeros, filter, ending, area);
  return true;
}

}  // namespace fastexec::planar
