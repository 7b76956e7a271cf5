// The kernel "convolution", in two dimensions. Its operands are out, the input, the weight and perhaps a bias.

#include "convolution/convolution.h"

namespace fastexec::products {
namespace {

struct ConvolutionOperands {
  Layout out, x;
  Matrix positions, filters, bias;  // of the output, the weight and the bias, with a row for each filter
  bool has_bias;

  explicit ConvolutionOperands(const Request& request)
      : out(request.operands[0]),
        x(request.operands[1]),
        positions(*positions_of(out)),
        filters{out.dtype, request.operands[2].strides[0], 1},
        bias{out.dtype, request.operand_count == 4 ? request.operands[3].strides[0] : 0, 0},
        has_bias(request.operand_count == 4) {}
};

template <typename T>
class Convolution final : public Kernel, ConvolutionOperands {
 public:
  Convolution(const Request& request, const ConvolutionSizes& sizes)
      : ConvolutionOperands(request), patches_(sizes), team_(team_for(request, sizes.effort())) {
    const auto pixels = positions_of(x);
    gathers_ = !sizes.is_pointwise() || !pixels;
    source_ = gathers_ ? patches_.matrix() : *pixels;
    const Extent extent{sizes.filters, patches_.most_positions(), sizes.depth()};
    product_ = Product<T>({extent, positions, filters, source_, bias, 1, has_bias ? 1. : 0.});
    pack_ = row_packer<T>(x.dtype);
    product_offset_ = gathers_ ? patches_.image.bytes + patches_.bytes : 0;
    part_bytes_ = product_offset_ + product_.scratch_bytes();
    scratch_bytes = team_.parts * part_bytes_;
    work = sizes.effort() / 4;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    const ConvolutionSizes& sizes = patches_.sizes;
    const Index size = size_of(x.dtype), blocks = patches_.blocks;
    team_.share(sizes.batch * sizes.groups * blocks, [&](int part, Index begin, Index end) {
      char* space = scratch + part * part_bytes_;
      T* image = reinterpret_cast<T*>(space);
      if (gathers_ && patches_.image.has_padding) std::memset(image, 0, patches_.image.bytes);
      for (Index task = begin; task < end;) {
        const Index entry = task / blocks / sizes.groups, group = task / blocks % sizes.groups;
        const Index filter = group * sizes.filters;
        const char* input = data[1] + (entry * x.strides[0] + group * sizes.channels * x.strides[1]) * size;
        if (gathers_) patches_.image.fill(image, input, x, pack_);
        for (Index index = task % blocks; index < blocks && task < end; ++index, ++task) {
          const auto block = patches_.block(index);
          const Index first = patches_.first_position(block);
          if (gathers_) patches_.gather(reinterpret_cast<T*>(space + patches_.image.bytes), image, block);
          const Addresses at{data[0] + entry * out.strides[0] * size + positions.bytes_to(filter, first),
                             data[2] + filters.bytes_to(filter, 0),
                             gathers_ ? space + patches_.image.bytes : input + source_.bytes_to(0, first),
                             has_bias ? data[3] + bias.bytes_to(filter, 0) : nullptr};
          product_.run(at, {sizes.filters, block.rows * block.columns, sizes.depth()}, space + product_offset_);
        }
      }
    });
    return true;
  }

 private:
  Patches<T> patches_;
  Team team_;
  bool gathers_;
  Matrix source_;
  Product<T> product_;
  Pack<T> pack_;
  Index product_offset_, part_bytes_;
};

// One filter for each channel, with the lanes along the channels.
template <typename T>
class Depthwise final : public Kernel, ConvolutionOperands {
 public:
  static Index effort_of(const ConvolutionSizes& sizes) {
    const Index pixels = sizes.down.inputs * sizes.across.inputs;
    return sizes.batch * round_up(sizes.groups, kLanes<T>) *
           (sizes.positions() * (3 * sizes.depth() + 16) + 8 * pixels);
  }

  Depthwise(const Request& request, const ConvolutionSizes& sizes)
      : ConvolutionOperands(request),
        sizes_(sizes),
        image_(sizes.down, sizes.across, sizes.groups, true),
        team_(team_for(request, sizes.batch > 1 ? effort_of(sizes) : 0)),
        pack_(row_packer<T>(x.dtype)),
        finish_(finisher<T>(x.dtype)) {
    const Index rows = sizes.depth() + 1 + sizes.across.outputs;
    part_bytes_ = image_.bytes + round_up(rows * image_.pixel_step * sizeof(T), kCacheLine);
    scratch_bytes = team_.parts * part_bytes_;
    work = effort_of(sizes) / 4;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    const Index size = size_of(x.dtype), channels = sizes_.groups, step = image_.pixel_step;
    const Axis down = sizes_.down, across = sizes_.across;
    const Problem copy{{}, positions.transposed(), {}, {}};
    team_.share(sizes_.batch, [&](int part, Index begin, Index end) {
      T* image = reinterpret_cast<T*>(scratch + part * part_bytes_);
      T *taps = image + image_.bytes / sizeof(T), *offsets = taps + sizes_.depth() * step, *sums = offsets + step;
      if (image_.has_padding) std::memset(image, 0, image_.bytes);
      pack_(taps, step, data[2], filters.transposed(), sizes_.depth(), channels);
      if (has_bias) pack_(offsets, step, data[3], bias.transposed(), 1, channels);
      for (Index entry = begin; entry < end; ++entry) {
        image_.fill(image, data[1] + entry * x.strides[0] * size, x, pack_);
        for (Index row = 0; row < down.outputs; ++row) {
          for (Index column = 0; column < across.outputs; ++column) {
            const T* corner = image + row * down.stride * image_.row_step + column * across.stride * step;
            Index channel = 0;
            for (; channel + 4 * kLanes<T> <= step; channel += 4 * kLanes<T>) {
              apply<4>(sums + column * step + channel, corner + channel, taps + channel, offsets + channel);
            }
            for (; channel < step; channel += kLanes<T>) {
              apply<1>(sums + column * step + channel, corner + channel, taps + channel, offsets + channel);
            }
          }
          char* target = data[0] + entry * out.strides[0] * size + positions.bytes_to(0, row * across.outputs);
          finish_(copy, target, nullptr, sums, step, across.outputs, channels);
        }
      }
    });
    return true;
  }

 private:
  template <Index Vectors>
  FASTEXEC_INLINE void apply(T* to, const T* corner, const T* taps, const T* offsets) const {
    const Index step = image_.pixel_step;
    Vec<T> sums[Vectors] = {};
    for (Index i = 0; i < sizes_.down.taps; ++i, corner += sizes_.down.dilation * image_.row_step) {
      const T* pixel = corner;
      for (Index j = 0; j < sizes_.across.taps; ++j, pixel += sizes_.across.dilation * step, taps += step) {
        FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) {
          sums[v] = multiply_add(load(pixel + v * kLanes<T>), load(taps + v * kLanes<T>), sums[v]);
        }
      }
    }
    FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) {
      store(to + v * kLanes<T>, has_bias ? sums[v] + load(offsets + v * kLanes<T>) : sums[v]);
    }
  }

  ConvolutionSizes sizes_;
  PaddedImage<T> image_;
  Team team_;
  Pack<T> pack_;
  Finish<T> finish_;
  Index part_bytes_;
};

std::unique_ptr<Kernel> prepare_convolution(const Request& request) {
  if (request.operand_count != 3 && request.operand_count != 4) return {};
  const Layout &out = request.operands[0], &x = request.operands[1];
  const auto sizes = ConvolutionSizes::of(request, out, x, request.operands[2]);
  if (!sizes) return {};
  if (request.operand_count == 4) {
    const Layout& bias = request.operands[3];
    if (bias.rank != 1 || bias.dtype != out.dtype || bias.sizes[0] != out.sizes[1]) return {};
  }
  return for_floating(out.dtype, [&]<typename S>(S) -> std::unique_ptr<Kernel> {
    using T = Wide<S>;
    const Index by_channels = Depthwise<T>::effort_of(*sizes), by_patches = sizes->effort();
    const bool is_depthwise = sizes->channels == 1 && sizes->filters == 1 && by_channels < by_patches;
    if (request.has_rival && !convolution_beats_aten(*sizes, out.dtype, is_depthwise ? by_channels : by_patches))
      return {};
    if (is_depthwise) return std::make_unique<Depthwise<T>>(request, *sizes);
    return std::make_unique<Convolution<T>>(request, *sizes);
  });
}

const Registration convolution("convolution", prepare_convolution);

}  // namespace
}  // namespace fastexec::products
