// Depthwise filters for "channels_last_convolution". The lanes run along the channels, and a *strip* of adjacent
// outputs of a row shares the pixels that it loads. The packed weight has a row of all channels for each tap.

#include "channels_last/convolution.h"

namespace fastexec::channels_last {
namespace {

struct Strip {
  const float *pixels, *weights;  // those of the first tap in the first row that is no padding
  Index rows;                     // of taps that are no padding
  Index row_step, pixel_step, tap_step, weight_step;
  // A row's taps come in `bundles`. Each has a bit for each pixel under the strip that is no padding.
  const uint32_t* inside;
  Index bundles;
  Index place, place_step, outputs;
};

constexpr Index span_of(Index taps, Index stride, Index outputs) { return (outputs - 1) * stride + taps; }

// A bundle has `Taps` adjacent taps. A strip `IsFull` if it has all of its outputs, and only half a bundle of pixels at
// each end may be padding.
template <Index Taps, Index Stride, Index Outputs, bool IsFull>
void filter_strip(const Strip& given, const Ending& given_ending) {
  constexpr Index kSpan = span_of(Taps, Stride, Outputs);
  const Strip strip = given;
  const Ending ending = given_ending;
  each_vector(ending.filters, [&](Index channel) __attribute__((always_inline)) {
    Floats sums[Outputs] = {};
    const float* weights = strip.weights + channel;
    for (Index row = 0; row < strip.rows; ++row) {
      for (Index bundle = 0; bundle < (Taps == 1 ? strip.bundles : 1); ++bundle) {
        Floats held[Taps];
        FASTEXEC_UNROLL for (Index tap = 0; tap < Taps; ++tap, weights += strip.weight_step) held[tap] = load(weights);
        const float* from = strip.pixels + channel + row * strip.row_step + bundle * strip.tap_step;
        const uint32_t inside = strip.inside[bundle];
        FASTEXEC_UNROLL for (Index at = 0; at < kSpan; ++at, from += strip.pixel_step) {
          forget_origin(from);
          const bool is_sure = IsFull && at >= Taps / 2 && at < kSpan - Taps / 2;
          if (!is_sure && __builtin_expect(!(inside >> at & 1), false)) continue;
          const Floats pixel = load(from);
          FASTEXEC_UNROLL for (Index tap = 0; tap < Taps; ++tap) {
            const Index output = (at - tap) / Stride;
            if (at >= tap && (at - tap) % Stride == 0 && output < Outputs) {
              sums[output] = plus_product(sums[output], pixel, held[tap]);
            }
          }
        }
      }
    }
    const Index outputs = IsFull ? Outputs : strip.outputs, first = strip.place + channel;
    FASTEXEC_UNROLL for (Floats& sum : sums) sum = ending.scaled(channel, sum);
    if (ending.residual) {
      FASTEXEC_UNROLL for (Index at = 0; at < Outputs; ++at) {
        if (at < outputs) sums[at] += load(ending.residual + first + at * strip.place_step);
      }
    }
    float* to = ending.out + first;
    FASTEXEC_UNROLL for (Index at = 0; at < Outputs; ++at, to += strip.place_step) {
      forget_origin(to);
      if (at < outputs) store(to, ending.clamped(sums[at]));
    }
  });
}

class Depthwise final : public Method {
 public:
  Depthwise(const Request& request, const Problem& problem)
      : Method(problem, 1), weight_step_(round_up(groups, kWidth)) {
    // Widths are mostly multiples of one of these.
    outputs_ = round_up(across.outputs, 7) < round_up(across.outputs, 8) ? 7 : 8;
    if (!bundles<3, 1>() && !bundles<3, 2>() && !bundles<5, 1>() && !bundles<5, 2>() && !bundles<7, 1>()) {
      outputs_ == 7 ? choose<1, 1, 7>() : choose<1, 1, 8>();
      bundles_ = across.taps, spacing_ = across.stride;
    }
    for (Index column = 0; column < across.outputs; column += outputs_) {
      bool is_full = column + outputs_ <= across.outputs;
      for (Index bundle = 0; bundle < bundles_; ++bundle) {
        const Index first = column * across.stride - across.padding + bundle * across.dilation;
        const Range inside = steps_into({0, across.inputs}, first, spacing_).within({0, 31});
        inside_.push_back(inside.size() ? ((1u << inside.size()) - 1) << inside.begin : 0);
        is_full &= (inside_.back() & middle_) == middle_;
      }
      filters_.push_back(is_full ? full_ : partial_);
    }
    std::vector<Index> sources;
    for (Index tap = 0; tap < taps(); ++tap)
      sources.push_back(weight.offset_of(0, tap / across.taps, tap % across.taps));
    packer_ = FilterPacker(sources, weight.group_stride);
    work = pixels() * groups * taps() / 2;
    team_ = products::team_for(request, 4 * work);
    set_memory(0, taps() * weight_step_, true);
  }

  void pack(char* packed, const char* weights) const noexcept override {
    for (Index at = 0; at < groups; at += kWidth) {
      const float* const from = reinterpret_cast<const float*>(weights) + at * weight.group_stride;
      packer_.pack(reinterpret_cast<float*>(packed) + at, weight_step_, from, groups - at);
    }
  }

  bool run_packed(char* const* data, char* scratch, const char* packed) const noexcept override {
    float* const factors = reinterpret_cast<float*>(scratch);
    find_factors(factors, data);
    const Ending end = ending(data, factors, 0, groups);
    team_.share(batch * down.outputs, [&](int, Index begin, Index last) {
      Strip strip{};
      strip.row_step = down.dilation * x.row_step, strip.pixel_step = spacing_ * x.pixel_step;
      strip.tap_step = across.dilation * x.pixel_step, strip.weight_step = weight_step_;
      strip.bundles = bundles_, strip.place_step = out.pixel_step;
      for (Index line = begin; line < last; ++line) {
        const Index entry = line / down.outputs, row = line % down.outputs, top = row * down.stride - down.padding;
        const Range rows = steps_into({0, down.inputs}, top, down.dilation).within({0, down.taps});
        strip.rows = rows.size();
        strip.weights = reinterpret_cast<const float*>(packed) + rows.begin * across.taps * weight_step_;
        strip.inside = inside_.data();
        for (Index column = 0; const Filter filter : filters_) {
          strip.pixels = reinterpret_cast<const float*>(data[1]) +
                         x.start_of(entry, top + rows.begin * down.dilation, column * across.stride - across.padding);
          strip.place = out.start_of(entry, row, column);
          strip.outputs = across.outputs - column;
          filter(strip, end);
          column += outputs_, strip.inside += bundles_;
        }
      }
    });
    return true;
  }

 private:
  using Filter = void (*)(const Strip&, const Ending&);

  // Takes all taps of a row as one bundle, if they are of this kind.
  template <Index Taps, Index Stride>
  bool bundles() {
    if (across.taps != Taps || across.stride != Stride || across.dilation != 1) return false;
    outputs_ == 7 ? choose<Taps, Stride, 7>() : choose<Taps, Stride, 8>();
    return true;
  }

  template <Index Taps, Index Stride, Index Outputs>
  void choose() {
    full_ = filter_strip<Taps, Stride, Outputs, true>, partial_ = filter_strip<Taps, Stride, Outputs, false>;
    middle_ = (1u << (span_of(Taps, Stride, Outputs) - Taps / 2)) - (1u << Taps / 2);
  }

  Filter full_, partial_;
  uint32_t middle_;              // the pixels that a full strip has
  std::vector<Filter> filters_;  // by strip
  FilterPacker packer_;
  std::vector<uint32_t> inside_;  // by strip and bundle
  Index weight_step_, outputs_, bundles_ = 1;
  Index spacing_ = 1;  // of the pixels that a bundle reads
};

}  // namespace

std::unique_ptr<Kernel> depthwise_method(const Request& request, const Problem& problem) {
  if (problem.channels > 1 || problem.filters > 1 || problem.groups < kWidth || problem.is_transposed) return nullptr;
  return std::make_unique<Depthwise>(request, problem);
}

}  // namespace fastexec::channels_last
