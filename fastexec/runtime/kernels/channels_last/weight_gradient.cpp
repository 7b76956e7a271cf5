// The kernel "channels_last_weight_gradient": the gradient of a convolution's weight, in float32, from images whose
// channels are contiguous. It takes one group of at least 16 filters.
//
// Its operands are that gradient, which may have any strides, the gradient of the output, and the input. Its ints are
// stride, padding and dilation, each down and across, and the number of groups.
//
// Either method comes to a few matrices of channels by filters, each of which is a product over the pixels.

#include <cmath>
#include <numeric>

#include "channels_last/winograd.h"

namespace fastexec::channels_last {
namespace {

constexpr Index kFewestFilters = 16;
// What a box or a band reads stays in L2, unless it would then be too short to repay adding to the sums.
constexpr Index kBoxBytes = 192 << 10, kFewestInBox = 128, kMostInBox = 1024, kFewestInBand = 48, kMostInBand = 128;

class WeightGradient : public Kernel, protected Geometry {
 protected:
  // `matrices` is how many there are, and `pieces` into how many the pixels are cut.
  WeightGradient(const Request& request, const Geometry& geometry, Index matrices, Index pieces)
      : Geometry(geometry), layout_(request.operands[0]), channel_rows_(channels), sum_rows_(channels) {
    // A last vector that is not full overlaps the one before, but has sums of its own.
    const Index whole = filters / kWidth;
    for (Index at = 0; at < whole; at += kPanelVectors) {
      panels_.push_back({at * kWidth, at * kWidth, std::min(kPanelVectors, whole - at)});
    }
    if (filters % kWidth) panels_.push_back({filters - kWidth, whole * kWidth, 1});
    sum_stride_ = round_up(filters, kWidth);
    matrix_ = term_step_for(channels * sum_stride_);
    sum_floats_ = matrices * matrix_;
    std::iota(channel_rows_.begin(), channel_rows_.end(), 0);
    for (Index channel = 0; channel < channels; ++channel) sum_rows_[channel] = channel * sum_stride_;
    work = pixels() * channels * filters * taps() / 4;
    team_ = products::team_for(request, pieces > 1 ? 4 * work : 0);
  }

  // Adds a.T @ b to a matrix of sums. a has a column for each channel, and b one for each filter.
  void add_product(float* sums, const float* a, Index a_step, const float* b, Index b_step,
                   std::span<const Run> runs) const {
    for (const Panel panel : panels_) {
      sweep({channels, panel.vectors, a, channel_rows_.data(), b + panel.filter, runs, sums + panel.column,
             sum_rows_.data(), true, nullptr, nullptr, false, a_step, b_step});
    }
  }

  // Calls add(sums, piece) for each piece. Each thread has sums of its own, followed by its other memory. The sums of
  // the first are the totals afterwards.
  float* add_all(char* scratch, Index part_floats, Index pieces, auto add) const {
    float* const totals = reinterpret_cast<float*>(scratch);
    team_.share(pieces, [&](int part, Index begin, Index end) {
      std::fill_n(totals + part * part_floats, sum_floats_, 0.f);
      for (Index piece = begin; piece < end; ++piece) add(totals + part * part_floats, piece);
    });
    for (int part = 1; part < team_.parts; ++part) {
      const float* const others = totals + part * part_floats;
      for (Index at = 0; at < sum_floats_; at += kWidth) store(totals + at, load(totals + at) + load(others + at));
    }
    return totals;
  }

  // Calls visit(place in a matrix, put), where put(i, j, values) writes that tap's gradients for a vector of filters.
  void each_result(char* gradient, auto visit) const {
    const Index* const strides = layout_.strides;
    for (Index column = 0; column < filters; column += kWidth) {
      for (Index channel = 0; channel < channels; ++channel) {
        float* const first =
            reinterpret_cast<float*>(gradient) + std::min(column, filters - kWidth) * strides[0] + channel * strides[1];
        visit(channel * sum_stride_ + column, [&](Index i, Index j, Floats values) {
          float* const to = first + i * strides[2] + j * strides[3];
          for (Index lane = 0; lane < kWidth; ++lane) write(to + lane * strides[0], values[lane]);
        });
      }
    }
  }

  Team team_;
  Index matrix_, sum_floats_;

 private:
  struct Panel {
    Index filter, column, vectors;
  };

  Layout layout_;
  std::vector<Panel> panels_;
  std::vector<Index> channel_rows_, sum_rows_;
  Index sum_stride_;
};

// A matrix for each tap.
class Direct final : public WeightGradient {
 public:
  static Boxes boxes_for(const Geometry& geometry) {
    const Index fitting = kBoxBytes / ((geometry.channels + geometry.filters) * sizeof(float));
    return {geometry.batch, geometry.down.outputs, geometry.across.outputs,
            std::clamp(fitting, kFewestInBox, kMostInBox)};
  }

  Direct(const Request& request, const Geometry& geometry)
      : WeightGradient(request, geometry, geometry.taps(), boxes_for(geometry).count), boxes_(boxes_for(geometry)) {
    part_floats_ = sum_floats_ + round_up(boxes_.most_pixels * sizeof(Run) / sizeof(float), 16);
    scratch_bytes = team_.parts * part_floats_ * sizeof(float);
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    const float* const totals = add_all(scratch, part_floats_, boxes_.count, [&](float* sums, Index index) {
      const Box box = boxes_[index];
      Run* const runs = reinterpret_cast<Run*>(sums + sum_floats_);
      for (Index tap = 0; tap < taps(); ++tap) {
        const Index top = tap / across.taps * down.dilation - down.padding;
        const Index left = tap % across.taps * across.dilation - across.padding;
        const Range rows = steps_into({0, down.inputs}, top, down.stride).within(box.rows);
        const Range columns = steps_into({0, across.inputs}, left, across.stride).within(box.columns);
        Run* end = runs;
        for (Index entry = box.entries.begin; entry < box.entries.end && columns.size(); ++entry) {
          for (Index row = rows.begin; row < rows.end; ++row) {
            *end++ = {x.start_of(entry, top + row * down.stride, left + columns.begin * across.stride),
                      out.start_of(entry, row, columns.begin), columns.size()};
          }
        }
        add_product(sums + tap * matrix_, reinterpret_cast<const float*>(data[2]), across.stride * x.pixel_step,
                    reinterpret_cast<const float*>(data[1]), out.pixel_step, {runs, end});
      }
    });
    each_result(data[0], [&](Index place, auto put) {
      for (Index i = 0, at = place; i < down.taps; ++i) {
        for (Index j = 0; j < across.taps; ++j, at += matrix_) put(i, j, load(totals + at));
      }
    });
    return true;
  }

 private:
  Boxes boxes_;
  Index part_floats_;
};

// A matrix for each of Winograd's terms.
class Winograd final : public WeightGradient {
  using Kind = LargeSquares;
  static constexpr Index kTerms = Kind::kSide * Kind::kSide;

 public:
  static bool gains(const Geometry& geometry) {
    const Index squares = Squares(geometry, Kind::kOutputs).count;
    return Squares::suit(geometry) && squares >= kFewestInBand && 3 * kTerms * squares < 2 * 9 * geometry.pixels();
  }

  Winograd(const Request& request, const Geometry& geometry)
      : WeightGradient(request, geometry, kTerms, Squares(geometry, Kind::kOutputs).count / kFewestInBand),
        direct_(request, geometry),
        squares_(geometry, Kind::kOutputs),
        pixel_pitch_(round_up(channels, kWidth)),
        gradient_pitch_(round_up(filters, kWidth)) {
    const Index fitting = kBoxBytes / (kTerms * (channels + filters) * sizeof(float));
    band_ = even_piece(squares_.count, std::clamp(fitting, kFewestInBand, kMostInBand));
    term_step_ = term_step_for(band_ * (pixel_pitch_ + gradient_pitch_));
    part_floats_ = sum_floats_ + kTerms * term_step_;
    scratch_bytes = std::max<Index>(team_.parts * part_floats_ * sizeof(float), direct_.scratch_bytes);
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    const float* const totals =
        add_all(scratch, part_floats_, ceil_div(squares_.count, band_), [&](float* sums, Index index) {
          float *const pixels = sums + sum_floats_, *const gradients = pixels + band_ * pixel_pitch_;
          const Range band{index * band_, std::min((index + 1) * band_, squares_.count)};
          squares_.each(band, [&](Index at, Squares::Corner corner) {
            transform_pixels<Kind::gradient_terms, Kind::kOutputs>(gradients + at * gradient_pitch_, term_step_,
                                                                   reinterpret_cast<const float*>(data[1]), out,
                                                                   down.outputs, across.outputs, corner, filters);
            corner.row -= down.padding, corner.column -= across.padding;
            transform_pixels<Kind::pixel_terms, Kind::kSide>(pixels + at * pixel_pitch_, term_step_,
                                                             reinterpret_cast<const float*>(data[2]), x, down.inputs,
                                                             across.inputs, corner, channels);
          });
          const Run run{0, 0, band.size()};
          for (Index term = 0; term < kTerms; ++term) {
            add_product(sums + term * matrix_, pixels + term * term_step_, pixel_pitch_, gradients + term * term_step_,
                        gradient_pitch_, {&run, 1});
          }
        });
    Floats total{};
    each_result(data[0], [&](Index place, auto put) {
      Cursor<const float> terms{totals + place, matrix_};
      transform(
          Kind::weight_gradients, [&](Index, Index) { return load(terms.next()); },
          [&](Index j, Index i, Floats values) { total += values, put(i, j, values); });
    });
    return std::isfinite(sum_of_lanes(total)) || direct_.run(data, scratch);
  }

 private:
  Direct direct_;
  Squares squares_;
  Index pixel_pitch_, gradient_pitch_, band_, term_step_, part_floats_;
};

std::unique_ptr<Kernel> prepare_weight_gradient(const Request& request) {
  if (request.operand_count != 3 || request.int_count != 7) return nullptr;
  const Layout& weight = request.operands[0];
  Geometry geometry;
  if (!geometry.read_from(request, request.operands[1], request.operands[2], weight)) return nullptr;
  if (geometry.groups != 1 || geometry.filters < kFewestFilters) return nullptr;
  if (weight.sizes[0] != geometry.filters || weight.sizes[1] != geometry.channels) return nullptr;
  if (Winograd::gains(geometry)) return std::make_unique<Winograd>(request, geometry);
  return std::make_unique<Direct>(request, geometry);
}

const Registration weight_gradient("channels_last_weight_gradient", prepare_weight_gradient);

}  // namespace
}  // namespace fastexec::channels_last
