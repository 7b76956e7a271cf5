// Convolutions: the weight, where it lies, times patches of the input that are gathered on the stack.

namespace fastexec {

// One spatial dimension. Its taps are `TapStep` apart within a filter.
template <Index Inputs, Index Outputs, Index Taps, Index Stride, Index Padding, Index Dilation, Index TapStep>
struct Axis {
  static constexpr Index outputs = Outputs, taps = Taps, stride = Stride, tap_step = TapStep;
  static constexpr bool padded = Padding > 0;

  static Index input(Index output, Index tap) { return output * Stride + tap * Dilation - Padding; }
  static bool inside(Index input) { return !padded || (input >= 0 && input < Inputs); }

  // Those of the `wanted` outputs for which a tap misses the padding.
  static Range unpadded(Range wanted, Index tap) {
    const Index offset = input(0, tap);
    return {most(wanted.begin, ceil_div(most(0, -offset), Stride)),
            least(wanted.end, ceil_div(most(0, Inputs - offset), Stride))};
  }
};

// The channels of a filter are `ChannelStep` apart.
template <typename Down, typename Across, Index Channels, Index ChannelStep>
struct Window {
  using Vertical = Down;
  using Horizontal = Across;
  static constexpr Index channels = Channels, channel_step = ChannelStep;
  static constexpr Index depth = Channels * Down::taps * Across::taps, positions = Down::outputs * Across::outputs;

  // Calls visit(input row, horizontal tap, offset in a filter) for the taps on rows that are not padding.
  template <typename Visit>
  FASTEXEC_INLINE void for_each_tap(Index output_row, Visit visit) {
    FASTEXEC_KEEP_LOOP
    for (Index i = 0; i < Down::taps; ++i) {
      const Index row = Down::input(output_row, i);
      if (!Down::inside(row)) continue;
      FASTEXEC_KEEP_LOOP
      for (Index j = 0; j < Across::taps; ++j) visit(row, j, i * Down::tap_step + j * Across::tap_step);
    }
  }
};

// Fills one column of `patches` for each output position, copying along whichever dimension is contiguous in it.
template <typename Shape, typename Patches, typename Image>
FASTEXEC_SHARED void gather_patches(Patches patches, Image image, Range positions) {
  using Across = typename Shape::Horizontal;
  for (Index row_start = positions.begin / Across::outputs * Across::outputs; row_start < positions.end;
       row_start += Across::outputs) {
    const Range wanted{most(0, positions.begin - row_start), least(Across::outputs, positions.end - row_start)};
    Shape::for_each_tap(row_start / Across::outputs, [&](Index row, Index tap, Index offset) FASTEXEC_INLINED {
      const Range run = Across::unpadded(wanted, tap);
      const auto target = [&](Index channel, Index output) FASTEXEC_INLINED {
        return patches.at(offset + channel * Shape::channel_step, row_start + output - positions.begin);
      };
      const auto source = [&](Index channel, Index output) FASTEXEC_INLINED {
        return image(0, channel).at(row, Across::input(output, tap));
      };
      if constexpr (Patches::row_stride == 1) {
        for (Index output = run.begin; output < run.end; ++output) {
          copy<Shape::channel_step, Image::inner_stride>(target(0, output), source(0, output), Shape::channels);
        }
      } else {
        constexpr Index source_stride = decltype(image(0, 0))::column_stride * Across::stride;
        FASTEXEC_KEEP_LOOP
        for (Index channel = 0; channel < Shape::channels; ++channel) {
          copy<1, source_stride>(target(channel, run.begin), source(channel, run.begin), run.end - run.begin);
        }
      }
    });
  }
}

// `out`, `weight` and `bias` are matrices by entry and group, with a row for each of a group's `Filters`.
template <Index Batch, Index Groups, Index Filters, typename Shape, Index PatchBlock, bool ChannelsLast,
          typename Activation, int Threads, typename Out, typename Image, typename Weight, typename Bias>
FASTEXEC_SHARED void convolution(Out out, Image x, Weight weight, Bias bias) {
  constexpr Index blocks = ceil_div(Shape::positions, PatchBlock);
  share_out_tasks<Batch * Groups * blocks, Threads>([=](Index task, auto part) FASTEXEC_INLINED {
    const Index entry = task / (Groups * blocks), group = task / blocks % Groups, first = task % blocks * PatchBlock;
    const Range positions{first, least(first + PatchBlock, Shape::positions)};
    alignas(64) float buffer[Shape::depth * PatchBlock];
    const Matrix<float, ChannelsLast ? 1 : PatchBlock, ChannelsLast ? Shape::depth : 1> patches{buffer};
    if constexpr (Shape::Vertical::padded || Shape::Horizontal::padded) std::memset(buffer, 0, sizeof buffer);
    gather_patches<Shape>(patches, Image{x(entry, group * Shape::channels).data}, positions);
    for_each_tile<Shape::positions, PatchBlock>(positions, [&](Index, auto count) FASTEXEC_INLINED {
      constexpr Index columns = decltype(count)::value;
      const auto target = out(entry, group).from(0, first);
      const Block block = multiply<Filters, columns, Shape::depth>(target, weight(0, group), patches, part);
      finish<Filters, columns, Activation>(block, target, bias(0, group), Absent{});
    });
  });
}

// One filter for each channel, with lanes along the channels. `out` and `weight` have a row for each channel.
template <Index Batch, Index Channels, typename Shape, typename Activation, int Threads,
          typename Out, typename Image, typename Weight, typename Bias>
FASTEXEC_SHARED void depthwise_convolution(Out out, Image x, Weight weight, Bias bias) {
  using Across = typename Shape::Horizontal;
  constexpr Index vectors = ceil_div(Channels, kLanes);
  constexpr Index out_stride = decltype(out(0, 0))::row_stride, filter_stride = decltype(weight(0, 0))::row_stride;
  share_out<Threads>([=](auto part) FASTEXEC_INLINED {
    const Range tasks = part.of(Batch * vectors);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index entry = task / vectors, channel = task % vectors * kLanes;
      const Index count = Channels % kLanes == 0 ? kLanes : least(kLanes, Channels - channel);
      Vec filter[Shape::depth], start(0.f);
      FASTEXEC_KEEP_LOOP
      for (Index tap = 0; tap < Shape::depth; ++tap) {
        filter[tap] = load<filter_stride>(weight(0, 0).at(channel, tap), count);
      }
      if constexpr (is_present<Bias>) start = load<decltype(bias(0, 0))::row_stride>(bias(0, 0).at(channel, 0), count);
      for (Index output_row = 0; output_row < Shape::Vertical::outputs; ++output_row) {
        FASTEXEC_KEEP_LOOP
        for (Index output = 0; output < Across::outputs; ++output) {
          Vec sum = start;
          Shape::for_each_tap(output_row, [&](Index row, Index tap, Index offset) FASTEXEC_INLINED {
            const Index column = Across::input(output, tap);
            if (!Across::inside(column)) return;
            const Vec values = load<Image::inner_stride>(x(entry, channel).at(row, column), count);
            sum = at::vec::fmadd(values, filter[offset], sum);
          });
          if constexpr (is_present<Activation>) sum = Activation::apply(sum);
          store<out_stride>(out(entry, 0).at(channel, output_row * Across::outputs + output), sum, count);
        }
      }
    }
  });
}

}  // namespace fastexec
