// A copy of a band of a float image, laid out so that a tap of a filter reads adjacent outputs from adjacent addresses.
//
// With a stride of 2, a tap sees only the even or only the odd columns, and likewise for rows. So each channel is split
// into such *planes*, with their padding written out. All rows of a plane have one length, the *pitch*. Number the
// outputs of the band by `row * pitch + column`: then a tap reads output p at p plus a constant, even across the end of
// a row. The few numbers between the end of a row and the pitch are computed too, and dropped.

#pragma once

#include <vector>

#include "convolution/convolution.h"

namespace fastexec::planar {

using products::Axis;
using Floats = Vec<float>;
constexpr Index kWidth = kLanes<float>;

// A tensor of floats in four dimensions whose rows are contiguous.
struct Image {
  Index entry_step = 0, channel_step = 0, row_step = 0, span = 0;

  Image() = default;
  explicit Image(const Layout& layout)
      : entry_step(layout.strides[0]), channel_step(layout.strides[1]), row_step(layout.strides[2]), span(1) {
    for (int dim = 0; dim < 4; ++dim) span += (layout.sizes[dim] - 1) * layout.strides[dim];
  }

  static bool describes(const Layout& layout) {
    const bool has_dense_rows = layout.rank == 4 && (layout.sizes[3] == 1 || layout.strides[3] == 1);
    return has_dense_rows && layout.dtype == DType::kFloat32 && layout.numel() > 0;
  }

  Index start_of(Index entry, Index channel) const { return entry * entry_step + channel * channel_step; }
};

// How the rows, or the columns, of an image are dealt out to planes.
struct Sampling {
  Index inputs, stride;
  Index reach = 0;                    // how much longer than the outputs a plane is
  std::vector<Index> origins;         // by plane: the input that it starts with, which is negative in the padding
  std::vector<Index> planes, shifts;  // by tap

  Sampling() = default;
  // With `plane_for_each_tap` there is more to copy, but the reach is 0.
  explicit Sampling(const Axis& axis, bool plane_for_each_tap = false) : inputs(axis.inputs), stride(axis.stride) {
    for (Index tap = 0; tap < axis.taps; ++tap) {
      const Index shift = plane_for_each_tap ? 0 : tap * axis.dilation / stride;
      const Index origin = tap * axis.dilation - shift * stride - axis.padding;
      planes.push_back(std::find(origins.begin(), origins.end(), origin) - origins.begin());
      if (planes.back() == count()) origins.push_back(origin);
      shifts.push_back(reach = shift);
    }
  }

  Index count() const { return origins.size(); }

  // Of `length` elements of a plane that start at this input, the first that is no padding and the one after the last.
  std::pair<Index, Index> inside(Index origin, Index length) const {
    const auto before = [&](Index input) { return input > origin ? std::min(steps_to(input - origin), length) : 0; };
    return {before(0), before(inputs)};
  }

 private:
  Index steps_to(Index distance) const { return stride == 1 ? distance : ceil_div(distance, stride); }
};

// A rectangle of outputs.
struct Area {
  Index row, rows, column, columns;
};

// Lane i of the result is from[i * Stride].
template <Index Stride>
FASTEXEC_INLINE Floats load_every(const float* from) {
  if constexpr (Stride == 1) {
    return load(from);
  } else {
    constexpr auto even = [](int lane) { return 2 * lane; };
    return products::shuffle<even>(load_every<Stride / 2>(from), load_every<Stride / 2>(from + Stride / 2 * kWidth));
  }
}

// Cuts the outputs into bands of one size, and copies what one band needs.
class Bands {
 public:
  Sampling down, across;
  Index pitch, channel_step;  // of the copy
  Index count;
  Area largest;

  Bands() = default;
  Bands(Sampling rows, Sampling columns, Index output_rows, Index output_columns, Index band_rows, Index band_columns)
      : down(std::move(rows)), across(std::move(columns)), all_{0, output_rows, 0, output_columns} {
    largest = {0, band_rows, 0, band_columns};
    bands_across_ = ceil_div(output_columns, band_columns);
    count = ceil_div(output_rows, band_rows) * bands_across_;
    pitch = band_columns + across.reach;
    // Copies move whole vectors, so there is room for one after each plane. An odd number of cache lines keeps the
    // channels out of each other's way in the cache.
    plane_step_ = round_up((band_rows + down.reach) * pitch + kWidth, 16);
    channel_step = down.count() * across.count() * plane_step_ | 16;
  }

  Area area(Index band) const {
    const Index row = band / bands_across_ * largest.rows, column = band % bands_across_ * largest.columns;
    return {row, std::min(largest.rows, all_.rows - row), column, std::min(largest.columns, all_.columns - column)};
  }

  Index positions(const Area& area) const { return (area.rows - 1) * pitch + area.columns; }

  // Where in a channel's copy this tap reads the band's first output.
  Index offset_of(Index i, Index j) const {
    return (down.planes[i] * across.count() + across.planes[j]) * plane_step_ + down.shifts[i] * pitch +
           across.shifts[j];
  }

  // Copies `channels` channels, the first of which is `start` elements into the image at `data`.
  void fill(float* to, const Image& image, const char* data, Index start, Index channels, const Area& area,
            float padding = 0) const {
    const float* first = reinterpret_cast<const float*>(data);
    const Source source{first + start, first + image.span, image.channel_step, image.row_step, channels, padding};
    if (across.stride == 1) return fill_planes<1>(to, source, area);
    if (across.stride == 2) return fill_planes<2>(to, source, area);
    across.stride == 4 ? fill_planes<4>(to, source, area) : fill_planes<0>(to, source, area);
  }

 private:
  struct Source {
    const float *first, *end;
    Index channel_step, row_step, channels;
    float padding;
  };

  // A `Stride` of 0 stands for any. Each row is written from left to right, so what a vector spills is overwritten.
  template <Index Stride>
  void fill_planes(float* planes, const Source source, const Area area) const {
    const Index rows = area.rows + down.reach, length = pitch, stride = Stride ? Stride : across.stride;
    const Index row_step = down.stride * source.row_step, step = channel_step;
    const Floats padding = splat(source.padding);
    const auto pad = [=](float* from, float* to) __attribute__((always_inline)) {
      for (; from < to; from += kWidth) store(from, padding);
    };
    for (const Index row_origin : down.origins) {
      const Index first_row = area.row * down.stride + row_origin;
      const auto [top, bottom] = down.inside(first_row, rows);
      for (const Index column_origin : across.origins) {
        const Index first_column = area.column * stride + column_origin;
        const auto [left, right] = across.inside(first_column, length);
        const Index skip = first_row * source.row_step + top * row_step + first_column + left * stride;
        const Index width = right - left, spill = round_up(width, kWidth) * stride;
        for (Index channel = 0; channel < source.channels; ++channel) {
          float* const plane = planes + channel * step;
          const float* from = source.first + channel * source.channel_step + skip;
          float* written = plane;
          for (float *to = plane + top * length + left, *end = plane + bottom * length; to < end; to += length) {
            pad(written, to);
            if (Stride && source.end - from >= spill) {
              for (Index at = 0; at < width; at += kWidth) {
                store(to + at, load_every<(Stride ? Stride : 1)>(from + at * Stride));
              }
            } else {
              for (Index at = 0; at < width; ++at) to[at] = read<float>(from + at * stride);
            }
            written = to + width;
            from += row_step;
          }
          pad(written, plane + rows * length);
          store(plane + rows * length, padding);
        }
        planes += plane_step_;
      }
    }
  }

  Area all_;
  Index bands_across_, plane_step_;
};

// The length of each of the fewest equal pieces that are at most `most` long.
constexpr Index even_piece(Index length, Index most) { return ceil_div(length, ceil_div(length, most)); }

// Bands of about `positions` outputs: whole rows if they are short enough.
inline Bands bands_of(const Axis& down, const Axis& across, const Sampling& columns, Index positions) {
  const bool is_cut = across.outputs > positions * 3 / 2;
  const Index width = is_cut ? round_up(even_piece(across.outputs, positions), 2 * kWidth) : across.outputs;
  const Index height = even_piece(down.outputs, ceil_div(positions * 5 / 4, width + columns.reach));
  // With a large dilation, most of a plane would lie between the taps.
  const auto or_smaller = [](const Sampling& given, const Axis& axis, Index length) {
    return given.count() * (length + given.reach) > 2 * axis.taps * length ? Sampling(axis, true) : given;
  };
  return Bands(or_smaller(Sampling(down), down, height), or_smaller(columns, across, width), down.outputs,
               across.outputs, height, width);
}

// Calls put_vector(at) until `count` elements are covered, of which the last may be covered twice. Fewer than a vector
// are left to put_few().
FASTEXEC_INLINE void cover(Index count, auto put_vector, auto put_few) {
  if (count < kWidth) return put_few();
  for (Index at = 0; at < count - kWidth; at += kWidth) put_vector(at);
  put_vector(count - kWidth);
}

}  // namespace fastexec::planar
