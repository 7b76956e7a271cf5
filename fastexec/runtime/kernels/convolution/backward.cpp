// The kernel "convolution_backward". It writes the gradients of the input, the weight and the bias, and reads the
// gradient of the output, the input and the weight. Its last three ints say which of the gradients it has.

#include "convolution/convolution.h"

namespace fastexec::products {
namespace {

enum Operand { kInputGrad, kWeightGrad, kBiasGrad, kOutGrad, kInput, kWeight, kOperands };

struct BackwardOperands {
  int places[kOperands];  // among those of the request, or -1
  Layout layouts[kOperands];

  bool has(Operand each) const { return places[each] >= 0; }
};

template <typename T>
class ConvolutionBackward final : public Kernel, BackwardOperands {
 public:
  ConvolutionBackward(const Request& request, const BackwardOperands& operands, const ConvolutionSizes& sizes)
      : BackwardOperands(operands),
        patches_(sizes),
        team_(team_for(request, sizes.batch > 1 ? 2 * sizes.effort() : 0)),
        out_grad_(*positions_of(layouts[kOutGrad])),
        pack_(row_packer<T>(kDTypeOf<T>)),
        finish_(finisher<T>(kDTypeOf<T>)) {
    const Index depth = sizes.depth(), count = patches_.most_positions(), filters = sizes.filters;
    const Matrix weight{kDTypeOf<T>, layouts[kWeight].strides[0], 1}, sums{kDTypeOf<T>, depth, 1};
    const Matrix row{kDTypeOf<T>, 0, 1};
    patch_grads_ = Product<T>({{depth, count, filters}, patches_.matrix(), weight.transposed(), out_grad_});
    weight_grads_ = Product<T>({{filters, depth, count}, sums, out_grad_, patches_.matrix().transposed(), sums, 1, 1});
    bias_grads_ = Product<T>({{1, filters, count}, row, row, out_grad_.transposed(), row, 1, 1});
    // Each thread has its own sums for the weight and the bias.
    sum_count_ = sizes.groups * filters * (depth + 1);
    ones_offset_ = round_up(sum_count_ * sizeof(T), kCacheLine);
    image_offset_ = ones_offset_ + round_up(count * sizeof(T), kCacheLine);
    product_offset_ = image_offset_ + 2 * patches_.image.bytes + patches_.bytes;
    part_bytes_ = product_offset_ +
                  std::max({patch_grads_.scratch_bytes(), weight_grads_.scratch_bytes(), bias_grads_.scratch_bytes()});
    scratch_bytes = team_.parts * part_bytes_;
    work = sizes.effort() / 2;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    const ConvolutionSizes& sizes = patches_.sizes;
    team_.share(sizes.batch, [&](int part, Index begin, Index end) {
      char* space = scratch + part * part_bytes_;
      std::memset(space, 0, image_offset_ + patches_.image.bytes);
      std::fill_n(reinterpret_cast<T*>(space + ones_offset_), patches_.most_positions(), T{1});
      for (Index entry = begin; entry < end; ++entry) {
        for (Index group = 0; group < sizes.groups; ++group) add_image(data, entry, group, space);
      }
    });
    T* sums = reinterpret_cast<T*>(scratch);
    for (int part = 1; part < team_.parts; ++part) {
      const T* others = reinterpret_cast<const T*>(scratch + part * part_bytes_);
      for (Index at = 0; at < sum_count_; at += kLanes<T>) store(sums + at, load(sums + at) + load(others + at));
    }
    const Index filters = sizes.groups * sizes.filters, depth = sizes.depth();
    if (has(kWeightGrad)) copy_filters(data[places[kWeightGrad]], sums);
    if (has(kBiasGrad))
      copy(data[places[kBiasGrad]], 0, layouts[kBiasGrad].strides[0], sums + filters * depth, 0, 1, filters);
    return true;
  }

 private:
  void copy(char* to, Index row_stride, Index column_stride, const T* from, Index stride, Index rows,
            Index columns) const {
    finish_({{}, {kDTypeOf<T>, row_stride, column_stride}, {}, {}}, to, nullptr, from, stride, rows, columns);
  }

  // The gradient has the memory format of the input, which need not be that of the weight.
  void copy_filters(char* to, const T* sums) const {
    const ConvolutionSizes& sizes = patches_.sizes;
    const Index depth = sizes.depth(), filters = sizes.groups * sizes.filters, stride = layouts[kWeightGrad].strides[0];
    if (filters_are_dense(layouts[kWeightGrad], sizes.channels_last))
      return copy(to, stride, 1, sums, depth, filters, depth);
    const Index inner = sizes.channels_last ? sizes.channels : depth / sizes.channels, outer = depth / inner;
    for (Index filter = 0; filter < filters; ++filter) {
      copy(to + filter * stride * sizeof(T), 1, outer, sums + filter * depth, inner, outer, inner);
    }
  }

  void add_image(char* const* data, Index entry, Index group, char* space) const {
    const ConvolutionSizes& sizes = patches_.sizes;
    const PaddedImage<T>& padded = patches_.image;
    const Index depth = sizes.depth(), filter = group * sizes.filters;
    const auto image_of = [&](Operand each, Index channel) {
      return data[places[each]] + (entry * layouts[each].strides[0] + channel * layouts[each].strides[1]) * sizeof(T);
    };
    T *image = reinterpret_cast<T*>(space + image_offset_), *image_grad = image + padded.bytes / sizeof(T);
    char *patches = space + image_offset_ + 2 * padded.bytes, *spare = space + product_offset_;
    char* weight_sums = space + filter * depth * sizeof(T);
    char* bias_sums = space + (sizes.groups * sizes.filters * depth + filter) * sizeof(T);
    const char* weight = data[places[kWeight]] + filter * layouts[kWeight].strides[0] * sizeof(T);
    if (has(kWeightGrad)) padded.fill(image, image_of(kInput, group * sizes.channels), layouts[kInput], pack_);
    if (has(kInputGrad)) std::memset(image_grad, 0, padded.bytes);
    for (Index index = 0; index < patches_.blocks; ++index) {
      const auto block = patches_.block(index);
      const Index count = block.rows * block.columns;
      const char* grads = image_of(kOutGrad, filter) + out_grad_.bytes_to(0, patches_.first_position(block));
      if (has(kWeightGrad)) {
        patches_.gather(reinterpret_cast<T*>(patches), image, block);
        weight_grads_.run({weight_sums, grads, patches, weight_sums}, {sizes.filters, depth, count}, spare);
      }
      if (has(kBiasGrad)) {
        bias_grads_.run({bias_sums, space + ones_offset_, grads, bias_sums}, {1, sizes.filters, count}, spare);
      }
      if (has(kInputGrad)) {
        patch_grads_.run({patches, weight, grads}, {depth, count, sizes.filters}, spare);
        patches_.scatter(reinterpret_cast<T*>(patches), image_grad, block);
      }
    }
    if (!has(kInputGrad)) return;
    const Index* strides = layouts[kInputGrad].strides;
    for (Index row = 0; row < padded.height; ++row) {
      char* to = image_of(kInputGrad, group * sizes.channels) + row * strides[2] * sizeof(T);
      const T* from = image_grad + padded.origin + row * padded.row_step;
      if (padded.channels_last) {
        copy(to, strides[3], strides[1], from, padded.pixel_step, padded.width, padded.channels);
      } else {
        copy(to, strides[1], strides[3], from, padded.channel_step, padded.channels, padded.width);
      }
    }
  }

  Patches<T> patches_;
  Team team_;
  Matrix out_grad_;
  Pack<T> pack_;
  Finish<T> finish_;
  Product<T> patch_grads_, weight_grads_, bias_grads_;
  Index sum_count_, ones_offset_, image_offset_, product_offset_, part_bytes_;
};

bool is_like(const Layout& first, const Layout& second) {
  return first.dtype == second.dtype &&
         std::equal(first.sizes, first.sizes + first.rank, second.sizes, second.sizes + second.rank);
}

std::unique_ptr<Kernel> prepare_convolution_backward(const Request& request) {
  if (request.int_count != 10) return {};
  BackwardOperands given{};
  int count = 0;
  for (int each = 0; each < kOperands; ++each) {
    given.places[each] = each >= kOutGrad || request.ints[7 + each] ? count++ : -1;
    if (count > request.operand_count) return {};
    if (given.places[each] >= 0) given.layouts[each] = request.operands[count - 1];
  }
  const auto& [input_grad, weight_grad, bias_grad, out_grad, input, weight] = given.layouts;
  Request forward = request;
  forward.int_count = 7;
  const auto sizes = ConvolutionSizes::of(forward, out_grad, input, weight);
  if (!sizes || (given.has(kInputGrad) && !is_like(input_grad, input))) return {};
  const auto is_dense = [](const Layout& each) {
    return filters_are_dense(each, false) || filters_are_dense(each, true);
  };
  if (given.has(kWeightGrad) && !(is_like(weight_grad, weight) && is_dense(weight_grad))) return {};
  if (given.has(kBiasGrad) && !is_like(bias_grad, Layout{input.dtype, 1, {weight.sizes[0]}, {}})) return {};
  if (request.has_rival && !convolution_beats_aten(*sizes, input.dtype, sizes->effort())) return {};
  if (input.dtype == DType::kFloat32) return std::make_unique<ConvolutionBackward<float>>(request, given, *sizes);
  if (input.dtype == DType::kFloat64) return std::make_unique<ConvolutionBackward<double>>(request, given, *sizes);
  return {};
}

const Registration convolution_backward("convolution_backward", prepare_convolution_backward);

}  // namespace
}  // namespace fastexec::products
