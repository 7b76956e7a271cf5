// What the two methods of "planar_convolution" share: the operands, the tiles of sums, and what happens to a sum.

#pragma once

#include "convolution/epilogue.h"
#include "planar/band.h"

namespace fastexec::planar {

// out = clamp(sum * scale + shift + residual), for the outputs of one filter. NaN stays NaN.
struct Ending {
  float scale, shift, lowest, highest;
  float* out;
  const float* residual;  // null, or laid out as `out` is

  FASTEXEC_INLINE Floats scaled(Floats sums) const { return multiply_add(sums, splat(scale), splat(shift)); }

  FASTEXEC_INLINE Floats clamped(Floats values) const {
    const Floats low = splat(lowest), high = splat(highest);
    values = low > values ? low : values;
    return high < values ? high : values;
  }

  FASTEXEC_INLINE void write_vector(Index place, Floats sums) const {
    store(out + place, clamped(residual ? scaled(sums) + load(residual + place) : scaled(sums)));
  }

  FASTEXEC_INLINE void write_few(Index place, Floats sums, Index count) const {
    store(out + place, clamped(residual ? scaled(sums) + load(residual + place, count) : scaled(sums)), count);
  }

  FASTEXEC_INLINE void write_run(Index place, const float* sums, Index count) const {
    cover(
        count, [&](Index at) { write_vector(place + at, load(sums + at)); },
        [&] { write_few(place, load(sums), count); });
  }
};

// sums[filter][position] = the sum over k of weights[filter][k] * inputs[offsets[k] + position]. The lanes run along
// the positions, and each weight is broadcast from where it lies, so weights are never packed.
struct Sweep {
  float* sums;
  const float *weights, *inputs;
  const Index* offsets;
  Index depth, positions;  // the positions are rounded up to whole vectors
  Index sums_stride, filter_stride, depth_stride;
  bool adds = false;            // to what `sums` holds
  const char* ahead = nullptr;  // what is prefetched meanwhile: weights that come later
  // If there are endings, one for each filter, the sums go straight to the output, from `place` on. That takes at
  // least a vector of positions.
  const Ending* endings = nullptr;
  Index place = 0;
};

constexpr Index kTileFilters = 6;

void sweep(const Sweep& sweep, Index filters);

// Calls visit(first, count) for tiles of nearly equal numbers of filters, since a low tile is a slow one.
FASTEXEC_INLINE void each_tile(Index begin, Index end, auto visit) {
  while (begin < end) {
    const Index left = end - begin;
    const Index count = left >= 2 * kTileFilters ? kTileFilters : left > kTileFilters ? (left + 1) / 2 : left;
    visit(begin, count);
    begin += count;
  }
}

// A request that has been checked. convolution.cpp says what its operands are.
struct Problem : products::Epilogue {
  Index batch, groups, channels, filters;  // the last two are those of one group
  Axis down, across;
  // A transposed convolution turns each pixel into a block of this size. Each place in it then counts as a filter.
  Index block_rows = 1, block_columns = 1;
  Index filter_stride, depth_stride;  // of the weight
  Image x, out;

  Index block() const { return block_rows * block_columns; }
  Index depth() const { return channels * down.taps * across.taps; }
  Index effort() const { return batch * groups * (filters + 4) * depth() * down.outputs * across.outputs; }

  FASTEXEC_INLINE Ending ending(char* const* data, const float* factors, Index entry, Index channel) const {
    const Index start = out.start_of(entry, channel);
    const int other = operands[kResidual];
    return {factors[channel],
            factors[shifts() + channel],
            lowest,
            highest,
            reinterpret_cast<float*>(data[0]) + start,
            other ? reinterpret_cast<const float*>(data[other]) + start : nullptr};
  }

  // Calls visit(part, entry, area, group, first filter, end of the filters), with filters counted over all groups.
  // Threads take whole bands if that is fair. Else each takes some of the filters in every band.
  void share(const Team& team, const Bands& bands, auto visit) const {
    const Index areas = batch * bands.count, all = groups * filters;
    const Index pieces = areas % team.parts == 0 || areas >= 6 * team.parts ? 1 : team.parts;
    team.share(pieces * areas, [&](int part, Index begin, Index end) {
      for (Index task = begin; task < end; ++task) {
        const Index piece = task / areas, entry = task % areas / bands.count, last = all * (piece + 1) / pieces;
        const Area area = bands.area(task % bands.count);
        for (Index filter = all * piece / pieces, group = filter / filters; filter < last; filter = ++group * filters) {
          visit(part, entry, area, group, filter, std::min(last, (group + 1) * filters));
        }
      }
    });
  }
};

// A faster way for the most common depthwise filters.
class Depthwise {
 public:
  static constexpr Index kRows = 4;  // of outputs, that are computed together

  static bool suits(const Problem& problem);
  explicit Depthwise(const Problem& problem);

  // Filters the channel that begins `start` elements into the image. Returns false, having done nothing, if the area is
  // too low or too narrow, or if a vector would reach beyond the image, as it would for the first and last channels.
  bool run(const Problem& problem, const char* image, Index start, const float* filter, const Ending& ending,
           const Area& area) const;

 private:
  static constexpr Index kMargin = 2 * kWidth + 2;  // how far past the end of a row it may read

  std::vector<float> zeros_;  // stands for a row of padding
};

// Returns `direct` itself where Winograd's method does not apply or would not gain.
std::unique_ptr<Kernel> with_winograd(const Request& request, const Problem& problem, std::unique_ptr<Kernel> direct);

}  // namespace fastexec::planar
