// Which pixels each output of a convolution reads. Padding is never made: a tap that would read it is left out.

#pragma once

#include "channels_last/tiles.h"
#include "convolution/convolution.h"

namespace fastexec::channels_last {

using products::Axis;

// A tensor of floats in four dimensions whose channels are contiguous.
struct Image {
  Index entry_step = 0, row_step = 0, pixel_step = 0;

  Image() = default;
  explicit Image(const Layout& layout)
      : entry_step(layout.strides[0]), row_step(layout.strides[2]), pixel_step(layout.strides[3]) {}

  static bool describes(const Layout& layout) {
    const bool has_dense_channels = layout.rank == 4 && (layout.sizes[1] == 1 || layout.strides[1] == 1);
    return has_dense_channels && layout.dtype == DType::kFloat32 && layout.numel() > 0;
  }

  Index start_of(Index entry, Index row, Index column) const {
    return entry * entry_step + row * row_step + column * pixel_step;
  }
};

// From `begin` up to `end`.
struct Range {
  Index begin, end;

  Index size() const { return std::max<Index>(end - begin, 0); }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// The numbers n from 0 on for which first + n * step lies in the range.
inline Range steps_into(Range range, Index first, Index step) {
  const auto before = [&](Index bound) {
    return bound <= first ? 0 : step == 1 ? bound - first : ceil_div(bound - first, step);
  };
  return {before(range.begin), before(range.end)};
}

// Outputs along one axis that have the same taps. The n-th is `output + n * output_step`, and each of its taps reads
// the input `n * input_step + distance`.
struct Stretch {
  struct Tap {
    Index index, distance;
  };

  Range numbers;
  Index output, output_step, input_step;
  std::vector<Tap> taps;
};

// A plain convolution has a stretch for the inside and a few for the borders. A transposed one has those for each
// remainder of its stride.
inline std::vector<Stretch> stretches_of(const Axis& axis, bool is_transposed) {
  std::vector<Stretch> found;
  const Index output_step = is_transposed ? axis.stride : 1, input_step = is_transposed ? 1 : axis.stride;
  for (Index first = 0; first < std::min(output_step, axis.outputs); ++first) {
    const Range all{0, ceil_div(axis.outputs - first, output_step)};
    const auto served_by = [&](Stretch::Tap tap) { return steps_into({0, axis.inputs}, tap.distance, input_step); };
    std::vector<Stretch::Tap> taps;
    std::vector<Index> cuts{all.begin, all.end};
    for (Index tap = 0; tap < axis.taps; ++tap) {
      const Index reach = tap * axis.dilation - axis.padding;
      if ((first - reach) % output_step) continue;
      taps.push_back({tap, is_transposed ? (first - reach) / output_step : reach});
      const Range served = served_by(taps.back());
      cuts.insert(cuts.end(), {std::min(served.begin, all.end), std::min(served.end, all.end)});
    }
    std::sort(cuts.begin(), cuts.end());
    for (size_t at = 1; at < cuts.size(); ++at) {
      const Range numbers{cuts[at - 1], cuts[at]};
      if (numbers.size() == 0) continue;
      found.push_back({numbers, first, output_step, input_step, {}});
      for (const Stretch::Tap tap : taps) {
        if (served_by(tap).within(numbers).size() > 0) found.back().taps.push_back(tap);
      }
    }
  }
  return found;
}

// Outputs that are computed together, while what they read stays in a cache.
struct Box {
  Range entries, rows, columns;
};

// Cuts the outputs into boxes of about `pixels` each: whole images, or whole rows, or pieces of a row.
class Boxes {
 public:
  Index count, most_pixels;

  Boxes() = default;
  Boxes(Index batch, Index rows, Index columns, Index pixels) : all_{batch, rows, columns} {
    piece_[2] = columns <= 2 * pixels ? columns : round_up(even_piece(columns, pixels), kTileRows);
    piece_[1] = even_piece(rows, ceil_div(pixels, piece_[2]));
    piece_[0] = even_piece(batch, std::max<Index>(pixels / (rows * columns), 1));
    most_pixels = piece_[0] * piece_[1] * piece_[2];
    for (int dim = 0; dim < 3; ++dim) pieces_[dim] = ceil_div(all_[dim], piece_[dim]);
    count = pieces_[0] * pieces_[1] * pieces_[2];
  }

  Box operator[](Index index) const {
    const auto range = [&](int dim, Index at) {
      return Range{at * piece_[dim], std::min((at + 1) * piece_[dim], all_[dim])};
    };
    const Index line = index / pieces_[2];
    return {range(0, line / pieces_[1]), range(1, line % pieces_[1]), range(2, index % pieces_[2])};
  }

 private:
  Index all_[3], piece_[3], pieces_[3];
};

// The sizes and layouts of a convolution, which its gradients share.
struct Geometry {
  Index batch, groups, channels, filters;  // the last two are those of one group
  Axis down, across;
  Image x, out;

  // The most taps of a filter, which bounds the tables that a kernel makes. passes/images.py has the same limit.
  static constexpr Index kMostTaps = 1024;

  Index taps() const { return down.taps * across.taps; }
  Index pixels() const { return batch * down.outputs * across.outputs; }

  // The request's first ints are stride, padding and dilation, each down and across, and the number of groups.
  // Every tap is checked against the image, so the number of outputs need not follow from these.
  bool read_from(const Request& request, const Layout& output, const Layout& input, const Layout& weight) {
    if (!Image::describes(output) || !Image::describes(input) || output.sizes[0] != input.sizes[0]) return false;
    if (weight.rank != 4 || weight.dtype != DType::kFloat32 || weight.numel() == 0) return false;
    const Index* ints = request.ints;
    if (std::min({ints[0], ints[1], ints[4], ints[5], ints[6]}) < 1 || std::min(ints[2], ints[3]) < 0) return false;
    const auto axis = [&](int at) {
      return Axis{input.sizes[2 + at], output.sizes[2 + at], weight.sizes[2 + at], ints[at],
                  ints[2 + at],        ints[4 + at]};
    };
    batch = input.sizes[0], groups = ints[6], channels = input.sizes[1] / groups, filters = output.sizes[1] / groups;
    down = axis(0), across = axis(1), x = Image(input), out = Image(output);
    if (input.sizes[1] % groups || output.sizes[1] % groups || taps() > kMostTaps) return false;
    join_rows_if_pointwise();
    return true;
  }

 private:
  // Where each output depends on one pixel alone, an image whose rows follow each other is one long row.
  void join_rows_if_pointwise() {
    const auto is_pointwise = [](const Axis& axis) { return axis.is_pointwise() && axis.stride == 1; };
    const auto is_flat = [&](const Image& image) { return image.row_step == across.inputs * image.pixel_step; };
    if (!is_pointwise(down) || !is_pointwise(across) || !is_flat(x) || !is_flat(out)) return;
    across.inputs = across.outputs *= down.inputs;
    down.inputs = down.outputs = 1;
  }
};

// Calls visit(first) for vectors that cover `count` elements, at least one vector's worth. The last two may overlap.
FASTEXEC_INLINE void each_vector(Index count, auto visit) {
  for (Index at = 0; at < count; at += kWidth) visit(std::min(at, count - kWidth));
}

}  // namespace fastexec::channels_last
