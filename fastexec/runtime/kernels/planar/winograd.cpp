// Winograd's method F(2 x 2, 3 x 3) for "planar_convolution": 16 products for a square of four outputs, in place of 36.
//
// The 4 x 4 pixels under a square, and each filter, are turned into 16 *terms*. Each term is a matrix product over the
// channels, and the 16 sums are turned into the outputs. Its constants are 1 and 1/2, so it is about as accurate as the
// direct method. Weights may change between calls, so their terms are made anew for each band, a few filters at a time.
//
// The terms are differences, in which an infinity would become NaN. So if a sum is not finite, the direct method runs.

#include <atomic>

#include "planar/convolution.h"

namespace fastexec::planar {
namespace {

constexpr Index kTerms = 16;
// The channels are taken in chunks, so that the terms of a tile's filters stay in L1 and those of a band in L2.
constexpr Index kChunk = 64, kBandBytes = 256 << 10, kMostSquares = 128;
constexpr Index kWeightTermStep = kTileFilters * kChunk;

FASTEXEC_INLINE void weight_terms(Floats a, Floats b, Floats c, auto put) {
  const Floats half = splat(0.5f), ends = (a + c) * half;
  put(0, a), put(1, multiply_add(b, half, ends)), put(2, multiply_add(b, -half, ends)), put(3, c);
}

FASTEXEC_INLINE void pixel_terms(Floats a, Floats b, Floats c, Floats d, auto put) {
  put(0, a - c), put(1, b + c), put(2, c - b), put(3, b - d);
}

// The terms of one filter, for as many channels as a vector has lanes. start(lane) is where a channel's weights are.
FASTEXEC_INLINE void transform_weights(float* to, auto start) {
  Floats taps[3][4];  // the nine weights as 0 to 3, 4 to 7 and 5 to 8
  FASTEXEC_UNROLL for (Index part = 0; part < 3; ++part) {
    FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) {
      const Index skip = part == 2 ? 5 : 4 * part;
      taps[part][i] = products::gather_quads<float>([&](Index quad) { return start(4 * quad + i) + skip; });
    }
    products::transpose_quads(taps[part]);
  }
  const auto tap = [&](Index at) { return at == 8 ? taps[2][3] : taps[at / 4][at % 4]; };
  Floats rows[4][3];
  FASTEXEC_UNROLL for (Index j = 0; j < 3; ++j) {
    weight_terms(tap(j), tap(3 + j), tap(6 + j), [&](Index i, Floats term) { rows[i][j] = term; });
  }
  FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) {
    weight_terms(rows[i][0], rows[i][1], rows[i][2],
                 [&](Index j, Floats term) { store(to + (4 * i + j) * kWeightTermStep, term); });
  }
}

__attribute__((flatten)) void transform_filter(float* to, const float* weights, Index channels) {
  Index first = 0;
  for (; first + kWidth <= channels; first += kWidth) {
    transform_weights(to + first, [from = weights + 9 * first](Index lane) { return from + 9 * lane; });
  }
  if (first < channels) {
    transform_weights(to + first, [=](Index lane) { return weights + 9 * std::min(first + lane, channels - 1); });
  }
}

class Winograd final : public Kernel, Problem {
 public:
  Winograd(const Request& request, const Problem& problem, std::unique_ptr<Kernel> direct)
      : Problem(problem), direct_(std::move(direct)), chunk_(std::min(channels, kChunk)) {
    // To the bands, a square is one output of a filter with four taps and a stride of 2.
    const auto by_squares = [](const Axis& axis) {
      return Axis{axis.inputs, ceil_div(axis.outputs, 2), 4, 2, axis.padding, 1};
    };
    const Axis rows = by_squares(down), columns = by_squares(across);
    const Index most = std::min<Index>(kMostSquares, kBandBytes / (kTerms * chunk_ * sizeof(float)));
    const Index width = even_piece(columns.outputs, most), height = best_height(rows.outputs, width, most);
    bands_ = Bands(Sampling(rows), Sampling(columns), rows.outputs, columns.outputs, height, width);
    for (Index term = 0; term < kTerms; ++term) pixel_offsets_[term] = bands_.offset_of(term / 4, term % 4);
    stride_ = round_up(height * width + kWidth, 16) | 16;
    for (Index channel = 0; channel < chunk_; ++channel) offsets_[channel] = channel * stride_;
    term_step_ = chunk_ * stride_ | 16;
    // The sums of all filters must be kept only if there are several chunks.
    const Index kept = channels > chunk_ ? filters : kTileFilters;
    sums_floats_ = kept * (kTerms * stride_ + 16);
    part_floats_ = kTerms * (kWeightTermStep + term_step_) + bands_.channel_step + sums_floats_;
    team_ = products::team_for(request, effort() / 2);
    scratch_bytes =
        std::max<Index>(direct_->scratch_bytes, factor_bytes() + team_.parts * part_floats_ * sizeof(float));
    work = effort() / 8;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    float* const factors = reinterpret_cast<float*>(scratch);
    find_factors(factors, data);
    std::atomic<bool> is_finite = true;
    share(team_, bands_, [&](int part, Index entry, const Area& area, Index group, Index begin, Index end) {
      float* const weight_terms = reinterpret_cast<float*>(scratch + factor_bytes()) + part * part_floats_;
      float *const terms = weight_terms + kTerms * kWeightTermStep, *const band = terms + kTerms * term_step_;
      const Index sums_stride = kTerms * stride_ + 16;
      for (Index first = 0; first < channels; first += chunk_) {
        const Index depth = std::min(chunk_, channels - first);
        for (Index channel = 0; channel < depth; ++channel) {
          bands_.fill(band, x, data[1], x.start_of(entry, group * channels + first + channel), 1, area);
          transform_pixels(terms + channel * stride_, band, area);
        }
        each_tile(begin, end, [&](Index filter, Index count) {
          const float* weights = reinterpret_cast<const float*>(data[2]) + filter * filter_stride + 9 * first;
          for (Index f = 0; f < count; ++f)
            transform_filter(weight_terms + f * kChunk, weights + f * filter_stride, depth);
          float* const sums = band + bands_.channel_step + (channels > chunk_ ? filter - begin : 0) * sums_stride;
          products::Prefetcher next(reinterpret_cast<const char*>(weights + count * filter_stride),
                                    9 * depth * sizeof(float), filter_stride * sizeof(float), kTileFilters, kTerms);
          for (Index term = 0; term < kTerms; ++term) {
            next.advance();
            const float* const inputs = terms + term * term_step_;
            sweep({sums + term * stride_, weight_terms + term * kWeightTermStep, inputs, offsets_, depth,
                   area.rows * area.columns, sums_stride, kChunk, 1, first > 0, reinterpret_cast<const char*>(inputs)},
                  count);
          }
          for (Index f = 0; first + depth == channels && f < count; ++f) {
            if (!finish(ending(data, factors, entry, filter + f), sums + f * sums_stride, area)) is_finite = false;
          }
        });
      }
    });
    return is_finite || direct_->run(data, scratch);
  }

 private:
  // The number of rows of squares in a band that leaves the fewest lanes idle. A band costs a vector's worth itself.
  static Index best_height(Index rows, Index width, Index most) {
    const auto cost = [&](Index height) {
      const auto of_band = [&](Index count) { return count ? round_up(count * width, kWidth) + kWidth : 0; };
      return rows / height * of_band(height) + of_band(rows % height);
    };
    Index best = 1;
    for (Index height = 2; height <= std::min(rows, most / width); ++height) {
      if (cost(height) < cost(best)) best = height;
    }
    return best;
  }

  // Numbers the squares without gaps. What a row's last vector spills is overwritten by the next row.
  __attribute__((flatten)) void transform_pixels(float* to, const float* band, const Area area) const {
    const Index step = term_step_, pitch = bands_.pitch;
    const float* const planes[2][2] = {{band + pixel_offsets_[0], band + pixel_offsets_[1]},
                                       {band + pixel_offsets_[4], band + pixel_offsets_[5]}};
    const Index count = area.rows * area.columns;
    // The tiles read up to the end of the last vector, and what was there before might be slow to compute with.
    for (Index term = 0; count % kWidth && term < kTerms; ++term) store(to + term * step + count, Floats{});
    for (Index row = 0; row < area.rows; ++row, to += area.columns) {
      for (Index column = 0; column < area.columns; column += kWidth) {
        Floats rows[4][4];
        FASTEXEC_UNROLL for (Index j = 0; j < 4; ++j) {
          const auto pixel = [&](Index i) {
            return load(planes[i % 2][j % 2] + (row + i / 2) * pitch + column + j / 2);
          };
          pixel_terms(pixel(0), pixel(1), pixel(2), pixel(3), [&](Index i, Floats term) { rows[i][j] = term; });
        }
        float* place = to + column;
        FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) {
          pixel_terms(rows[i][0], rows[i][1], rows[i][2], rows[i][3], [&](Index, Floats term) {
            store(place, term);
            place += step;
          });
        }
      }
    }
  }

  // Writes the outputs of one filter, and returns whether their sums were finite.
  __attribute__((flatten)) bool finish(const Ending ending, const float* sums, const Area area) const {
    const Index step = stride_, row_step = out.row_step, count = area.rows * area.columns;
    // The upper and the lower outputs of all squares, in their order.
    alignas(64) float lines[2][2 * (kMostSquares + kWidth)];
    Floats zero_if_finite{};
    for (Index at = 0; at < count; at += kWidth) {
      Floats halves[2][4];
      FASTEXEC_UNROLL for (Index j = 0; j < 4; ++j) {
        const auto sum = [&](Index i) { return load(sums + (4 * i + j) * step + at); };
        halves[0][j] = sum(0) + sum(1) + sum(2);
        halves[1][j] = sum(1) - sum(2) - sum(3);
      }
      FASTEXEC_UNROLL for (Index i = 0; i < 2; ++i) {
        const Floats left = halves[i][0] + halves[i][1] + halves[i][2];
        const Floats right = halves[i][1] - halves[i][2] - halves[i][3];
        zero_if_finite = multiply_add(left + right, Floats{}, zero_if_finite);
        constexpr auto low = [](int lane) { return lane / 2 + lane % 2 * int{kWidth}; };
        constexpr auto high = [](int lane) { return int{kWidth} / 2 + lane / 2 + lane % 2 * int{kWidth}; };
        store(lines[i] + 2 * at, products::shuffle<low>(left, right));
        store(lines[i] + 2 * at + kWidth, products::shuffle<high>(left, right));
      }
    }
    const Index rows = std::min(2 * area.rows, down.outputs - 2 * area.row);
    const Index columns = std::min(2 * area.columns, across.outputs - 2 * area.column);
    for (Index row = 0; row < rows; ++row) {
      const Index place = (2 * area.row + row) * row_step + 2 * area.column;
      ending.write_run(place, lines[row % 2] + row / 2 * 2 * area.columns, columns);
    }
    return sum_of_lanes(zero_if_finite) == 0;
  }

  std::unique_ptr<Kernel> direct_;
  Bands bands_;
  Team team_;
  Index chunk_, pixel_offsets_[kTerms], offsets_[kChunk];
  Index stride_;  // from the terms of one channel to those of the next, and from the sums of one term to the next
  Index term_step_, sums_floats_, part_floats_;
};

}  // namespace

std::unique_ptr<Kernel> with_winograd(const Request& request, const Problem& problem, std::unique_ptr<Kernel> direct) {
  const auto suits = [](const Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 && axis.outputs >= 5;
  };
  // The transforms take time for each channel and each filter, and the gain is for each pair of them.
  const bool repays = problem.channels * problem.filters >= 8 * (problem.channels + problem.filters);
  if (!suits(problem.down) || !suits(problem.across) || !repays) return direct;
  return std::make_unique<Winograd>(request, problem, std::move(direct));
}

}  // namespace fastexec::planar
