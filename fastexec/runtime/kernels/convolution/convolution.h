// Convolutions as products: the weight, where it lies, times patches that are gathered from a padded copy of an image.

#pragma once

#include <optional>

#include "arch/quads.h"
#include "product/product.h"

namespace fastexec::products {

struct Axis {
  Index inputs, outputs, taps, stride, padding, dilation;

  bool is_valid() const {
    const Index room = inputs + 2 * padding - dilation * (taps - 1) - 1;
    return stride > 0 && padding >= 0 && dilation > 0 && room >= 0 && outputs == room / stride + 1;
  }
  bool is_pointwise() const { return taps == 1 && padding == 0 && inputs == outputs; }
};

// An image as a matrix with a row for each channel and a column for each position, if its strides allow that.
inline std::optional<Matrix> positions_of(const Layout& image) {
  if (image.sizes[3] == 1) return Matrix{image.dtype, image.strides[1], image.strides[2]};
  if (image.sizes[2] > 1 && image.strides[2] != image.sizes[3] * image.strides[3]) return {};
  return Matrix{image.dtype, image.strides[1], image.strides[3]};
}

// Whether the weights of each filter follow each other in memory, in this order of dimensions.
inline bool filters_are_dense(const Layout& weight, bool channels_last) {
  Index step = 1;
  for (int place = 0; place < 3; ++place) {
    const int dim = channels_last ? (place == 0 ? 1 : 4 - place) : 3 - place;
    if (weight.sizes[dim] != 1 && weight.strides[dim] != step) return false;
    step *= weight.sizes[dim];
  }
  return true;
}

struct ConvolutionSizes {
  Index batch, groups, channels, filters;  // the last two are those of one group
  Axis down, across;
  bool channels_last;  // in a filter

  Index depth() const { return channels * down.taps * across.taps; }
  Index positions() const { return down.outputs * across.outputs; }
  bool is_pointwise() const { return down.is_pointwise() && across.is_pointwise(); }

  // In multiply-adds. Gathering a patch costs as much as applying several filters to it, and a call has its price.
  Index effort() const {
    const Index run = channels_last ? channels : across.outputs;
    const Index gathering = !channels_last && across.stride > 2 ? 24 : 6 + 32 / run;
    return batch * groups * ((filters + gathering) * std::max<Index>(positions(), 4) * depth() + 4000);
  }

  // The ints are stride, padding and dilation, each down and across, and the number of groups.
  static std::optional<ConvolutionSizes> of(const Request& request, const Layout& out, const Layout& x,
                                            const Layout& weight) {
    if (request.int_count != 7 || out.rank != 4 || x.rank != 4 || weight.rank != 4) return {};
    const Index *ints = request.ints, groups = ints[6];
    if (x.dtype != out.dtype || weight.dtype != out.dtype || groups < 1 || !x.numel() || !weight.numel()) return {};
    const auto axis = [&](int at) {
      return Axis{x.sizes[2 + at], out.sizes[2 + at], weight.sizes[2 + at], ints[at], ints[2 + at], ints[4 + at]};
    };
    const ConvolutionSizes sizes{x.sizes[0],
                                 groups,
                                 weight.sizes[1],
                                 weight.sizes[0] / groups,
                                 axis(0),
                                 axis(1),
                                 !filters_are_dense(weight, false)};
    const bool fit = out.sizes[0] == sizes.batch && x.sizes[1] == groups * sizes.channels &&
                     weight.sizes[0] == groups * sizes.filters && out.sizes[1] == weight.sizes[0];
    if (!fit || !sizes.down.is_valid() || !sizes.across.is_valid()) return {};
    if (!filters_are_dense(weight, sizes.channels_last) || !positions_of(out)) return {};
    return sizes;
  }
};

// The channels of one group, with their padding, in T.
template <typename T>
struct PaddedImage {
  Index channels, height, width, channel_step, row_step, pixel_step, origin, bytes;
  bool channels_last, has_padding;

  PaddedImage(const Axis& down, const Axis& across, Index count, bool last)
      : channels(count), height(down.inputs), width(across.inputs), channels_last(last) {
    // Copies move whole vectors, so what follows a run of elements is room for them.
    const Index rows = height + 2 * down.padding;
    pixel_step = last ? round_up(channels, kLanes<T>) : 1;
    row_step = (across.padding + width + std::max(across.padding, last ? 0 : kLanes<T>)) * pixel_step;
    channel_step = last ? 1 : rows * row_step;
    origin = down.padding * row_step + across.padding * pixel_step;
    bytes = round_up((rows * row_step * (last ? 1 : channels) + 2 * kLanes<T>)*sizeof(T), kCacheLine);
    has_padding = down.padding > 0 || across.padding > 0;
  }

  // The padding must be zero already.
  void fill(T* image, const char* from, const Layout& x, Pack<T> pack) const {
    const Index size = size_of(x.dtype), *strides = x.strides;
    image += origin;
    if (!channels_last && strides[3] == 1 && channels < height) {
      for (Index channel = 0; channel < channels; ++channel, from += strides[1] * size) {
        pack(image + channel * channel_step, row_step, from, {x.dtype, strides[2], 1}, height, width);
      }
      return;
    }
    for (Index row = 0; row < height; ++row, image += row_step, from += strides[2] * size) {
      if (channels_last) {
        pack(image, pixel_step, from, {x.dtype, strides[3], strides[1]}, width, channels);
        continue;
      }
      pack(image, channel_step, from, {x.dtype, strides[1], strides[3]}, channels, width);
      for (Index channel = 0; strides[3] != 1 && channel < channels; ++channel) {
        store(image + channel * channel_step + width, Vec<T>{});
      }
    }
  }
};

// The patches of a block of output positions: a matrix with a row for each weight of a filter.
template <typename T>
struct Patches {
  // Whole rows of the output, or a piece of one.
  struct Block {
    Index row, rows, column, columns;
  };

  ConvolutionSizes sizes;
  PaddedImage<T> image;
  Index block_rows, block_columns, blocks_across, blocks, stride, bytes;

  explicit Patches(const ConvolutionSizes& given)
      : sizes(given), image(given.down, given.across, given.channels, given.channels_last) {
    const Index depth = sizes.depth(), rows = sizes.down.outputs, columns = sizes.across.outputs;
    const Index most = std::max<Index>(sizes.channels_last ? 192 : 96, (16 << 10) / sizeof(T) / depth);
    block_columns = columns <= 2 * most ? columns : round_up(most, 64);
    block_rows = ceil_div(rows, ceil_div(rows, ceil_div(most, columns)));
    blocks_across = ceil_div(columns, block_columns);
    blocks = ceil_div(rows, block_rows) * blocks_across;
    stride = round_up((sizes.channels_last ? depth : most_positions()) + kLanes<T> - 1, 16) | 16;
    bytes = stride * (sizes.channels_last ? most_positions() : depth) * sizeof(T);
  }

  Index most_positions() const { return block_rows * block_columns; }
  Matrix matrix() const {
    return sizes.channels_last ? Matrix{kDTypeOf<T>, 1, stride} : Matrix{kDTypeOf<T>, stride, 1};
  }
  Index first_position(const Block& block) const { return block.row * sizes.across.outputs + block.column; }

  Block block(Index index) const {
    const Index row = index / blocks_across * block_rows, column = index % blocks_across * block_columns;
    return {row, std::min(block_rows, sizes.down.outputs - row), column,
            std::min(block_columns, sizes.across.outputs - column)};
  }

  void gather(T* patches, T* padded, const Block& block) const {
    const Index step = sizes.channels_last ? 1 : sizes.across.stride;
    if (step == 1) {
      for_each_run(patches, padded, block, [](T* to, const T* from, Index count) {
        for (Index done = 0; done < count; done += kLanes<T>) store(to + done, load(from + done));
      });
    } else if (step == 2) {
      for_each_run(patches, padded, block, [](T* to, const T* from, Index count) {
        for (Index done = 0; done < count; done += kLanes<T>, from += 2 * kLanes<T>) {
          store(to + done, shuffle<[](int lane) { return 2 * lane; }>(load(from), load(from + kLanes<T>)));
        }
      });
    } else {
      for_each_run(patches, padded, block, [step](T* to, const T* from, Index count) {
        for (Index done = 0; done < count; ++done) to[done] = from[done * step];
      });
    }
  }

  // The reverse: adds each element of the patches to the pixel that it would be gathered from.
  void scatter(T* patches, T* padded, const Block& block) const {
    const Index step = sizes.channels_last ? 1 : sizes.across.stride;
    for_each_run(patches, padded, block, [step](const T* from, T* to, Index count) {
      Index done = 0;
      for (; step == 1 && done + kLanes<T> <= count; done += kLanes<T>) {
        store(to + done, load(to + done) + load(from + done));
      }
      for (; done < count; ++done) to[done * step] += from[done];
    });
  }

 private:
  // Calls visit(elements of the patches, their first pixel, count). What it writes past a run is written again later.
  template <typename Visit>
  FASTEXEC_INLINE void for_each_run(T* patches, T* padded, Block block, Visit visit) const {
    const Axis down = sizes.down, across = sizes.across;
    const Index channels = sizes.channels, next = stride, channel_step = image.channel_step;
    const Index row_step = down.stride * image.row_step, column_step = across.stride * image.pixel_step;
    const Index tap_down = down.dilation * image.row_step, tap_across = across.dilation * image.pixel_step;
    padded += block.row * row_step + block.column * column_step;
    if (sizes.channels_last) {
      const bool joins = tap_across == channels;
      const Index runs = joins ? 1 : across.taps, length = joins ? across.taps * channels : channels;
      for (Index row = 0; row < block.rows; ++row, padded += row_step) {
        for (Index column = 0; column < block.columns; ++column, patches += next) {
          for (Index i = 0; i < down.taps; ++i) {
            for (Index j = 0; j < runs; ++j) {
              visit(patches + (i * runs + j) * length, padded + column * column_step + i * tap_down + j * tap_across,
                    length);
            }
          }
        }
      }
      return;
    }
    const Index filter_step = down.taps * across.taps * next;
    for (Index i = 0; i < down.taps; ++i) {
      for (Index j = 0; j < across.taps; ++j, patches += next) {
        for (Index row = 0; row < block.rows; ++row) {
          T *to = patches + row * block.columns, *from = padded + i * tap_down + j * tap_across + row * row_step;
          for (Index channel = 0; channel < channels; ++channel, to += filter_step, from += channel_step) {
            visit(to, from, block.columns);
          }
        }
      }
    }
  }
};

// oneDNN has a fixed cost of some 20 microseconds, and it reorders its operands on each call. It has no float64.
inline bool convolution_beats_aten(const ConvolutionSizes& sizes, DType dtype, Index effort) {
  const Rival rival = rival_for(dtype);
  if (rival == Rival::kFaster) return effort <= 1 << 18;
  const bool has_no_rival = dtype != DType::kFloat32 && rival == Rival::kSlow;
  if (sizes.groups > 8) return has_no_rival || effort <= 4'000'000;
  return has_no_rival || effort <= (rival == Rival::kSlow ? 32'000'000 : 8'000'000) ||
         sizes.batch * sizes.positions() <= 32;
}

}  // namespace fastexec::products
