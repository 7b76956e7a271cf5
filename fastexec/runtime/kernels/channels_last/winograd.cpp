// Winograd's method for "channels_last_convolution". The squares are taken in *bands* and the channels in *chunks*, so
// that the terms of their pixels stay in L2. The packed weight has a matrix for each chunk, panel and term, in that
// order.

#include "channels_last/winograd.h"

#include <atomic>

#include "channels_last/convolution.h"

namespace fastexec::channels_last {
namespace {

constexpr Index kChunk = 64, kBandBytes = 256 << 10, kMostSquares = 64;
constexpr Index kPackedTogether = 4;  // channels, whose 36 weights are whole quads

template <typename Kind>
class Winograd final : public Method {
  static constexpr Index kSide = Kind::kSide, kTerms = kSide * kSide;

 public:
  Winograd(const Request& request, const Problem& problem)
      : Method(problem, kSide),
        direct_(direct_method(request, problem)),
        squares_(problem, Kind::kOutputs),
        chunks_(ceil_div(channels, kChunk)),
        panels_(ceil_div(filters, kPanel)) {
    const Index depth = ceil_div(channels, chunks_);
    const Index most = std::min<Index>(kMostSquares, kBandBytes / (kTerms * depth * sizeof(float)));
    band_ = even_piece(squares_.count, most);
    if (squares_.count > 4 * most) band_ = band_ / kTileRows * kTileRows;
    for (Index at = 0; at < band_; ++at) term_rows_[at] = at * round_up(depth, kWidth), sum_rows_[at] = at * kPanel;
    term_step_ = term_step_for(band_ * round_up(depth, kWidth));
    sum_step_ = term_step_for(band_ * kPanel);
    one_ = packer_for(1), several_ = packer_for(kPackedTogether);
    team_ = products::team_for(request, effort() / 3);
    work = effort() / 8;
    // The sums of all panels must be kept only if there are several chunks.
    const Index part_floats =
        kTerms * (matrix_for(kChunk, kPanel) + term_step_ + (chunks_ > 1 ? panels_ : 1) * sum_step_);
    const Index packed_floats = packed_start(chunks_, 0);
    set_memory(part_floats * sizeof(float), packed_floats, is_worth_packing_first(packed_floats, bands()));
    scratch_bytes = std::max(scratch_bytes, direct_->scratch_bytes);
  }

  void pack(char* packed, const char* weights) const noexcept override {
    for (Index chunk = 0; chunk < chunks_; ++chunk) {
      for (Index first = 0; first < filters; first += kPanel) {
        const Range depth = channels_of(chunk);
        pack_panel(reinterpret_cast<float*>(packed) + packed_start(chunk, first), weights, depth, first);
      }
    }
  }

  bool run_packed(char* const* data, char* scratch, const char* packed) const noexcept override {
    float* const factors = reinterpret_cast<float*>(scratch);
    find_factors(factors, data);
    std::atomic<bool> is_finite = true;
    share(bands(), panels_, [&](int part, Index index, Range panels) {
      float* const own = reinterpret_cast<float*>(space_of(part, scratch));
      float *const terms = own + kTerms * matrix_for(kChunk, kPanel), *const all_sums = terms + kTerms * term_step_;
      const Range band{index * band_, std::min((index + 1) * band_, squares_.count)};
      for (Index chunk = 0; chunk < chunks_; ++chunk) {
        const Range depth = channels_of(chunk);
        squares_.each(band, [&](Index at, Squares::Corner corner) {
          corner.row -= down.padding, corner.column -= across.padding;
          transform_pixels<Kind::pixel_terms, kSide>(terms + term_rows_[at], term_step_,
                                                     reinterpret_cast<const float*>(data[1]) + depth.begin, x,
                                                     down.inputs, across.inputs, corner, depth.size());
        });
        for (Index panel = panels.begin; panel < panels.end; ++panel) {
          const Index first = panel * kPanel, count = std::min(kPanel, filters - first);
          float* const sums = all_sums + (chunks_ > 1 ? panel : 0) * kTerms * sum_step_;
          const Run run{0, 0, depth.size()};
          Sweep tiles{band.size(), ceil_div(count, kWidth), terms, term_rows_, own, {&run, 1}, sums, sum_rows_,
                      chunk > 0};
          if (packed) {
            tiles.b = reinterpret_cast<const float*>(packed) + packed_start(chunk, first);
          } else {
            pack_panel(own, data[2], depth, first);
          }
          const Index matrix = matrix_for(depth.size(), tiles.vectors * kWidth);
          for (Index term = 0; term < kTerms;
               ++term, tiles.a += term_step_, tiles.b += matrix, tiles.sums += sum_step_) {
            // Without a packed weight, each term prefetches one filter of the next panel.
            tiles.ahead = packed ? tiles.b + 2 * matrix : source_of(data[2], depth.begin, first + count + term);
            sweep(tiles);
          }
          if (chunk == chunks_ - 1 && !finish(ending(data, factors, first, count), sums, band)) is_finite = false;
        }
      }
    });
    return is_finite || direct_->run(data, scratch);
  }

 private:
  Index bands() const { return ceil_div(squares_.count, band_); }
  Range channels_of(Index chunk) const { return {channels * chunk / chunks_, channels * (chunk + 1) / chunks_}; }

  // The extra cache line keeps the terms of a filter out of each other's way in the cache.
  static Index matrix_for(Index depth, Index width) { return depth * width + 16; }

  Index packed_start(Index chunk, Index filter) const {
    const Range depth = channels_of(chunk);
    const Index earlier_chunks = depth.begin * round_up(filters, kWidth) + chunk * panels_ * matrix_for(0, 0);
    return kTerms * (earlier_chunks + filter / kPanel * matrix_for(depth.size(), kPanel));
  }

  const float* source_of(const char* weights, Index channel, Index filter) const {
    return reinterpret_cast<const float*>(weights) + channel * weight.channel_stride + filter * weight.filter_stride;
  }

  FilterPacker packer_for(Index count) const {
    std::vector<Index> sources;
    for (Index at = 0; at < 9 * count; ++at) sources.push_back(weight.offset_of(at / 9, at / 3 % 3, at % 3));
    return FilterPacker(sources, weight.filter_stride);
  }

  void pack_panel(float* to, const char* weights, Range depth, Index first) const {
    const Index width = round_up(std::min(kPanel, filters - first), kWidth), matrix = matrix_for(depth.size(), width);
    for (Index row = 0, count; row < depth.size(); row += count) {
      count = depth.size() - row >= kPackedTogether ? kPackedTogether : 1;
      for (Index at = 0; at < width; at += kWidth) {
        Floats taps[9 * kPackedTogether];
        const float* const from = source_of(weights, depth.begin + row, first + at);
        (count == 1 ? one_ : several_).pack(reinterpret_cast<float*>(taps), kWidth, from, filters - first - at);
        for (Index channel = 0; channel < count; ++channel) {
          Cursor<float> terms{to + (row + channel) * width + at, matrix};
          transform(
              Kind::weight_terms, [&](Index i, Index j) { return taps[9 * channel + 3 * i + j]; },
              [&](Index, Index, Floats term) __attribute__((always_inline)) { store(terms.next(), term); });
        }
      }
    }
  }

  // Writes the outputs of a panel, and returns whether their sums were finite.
  __attribute__((noinline)) bool finish(const Ending ending, const float* sums, Range band) const {
    const Index row_step = out.row_step, pixel_step = out.pixel_step, sum_step = sum_step_;
    Floats total{};
    squares_.each(band, [&](Index at, Squares::Corner corner) __attribute__((always_inline)) {
      const Index rows = down.outputs - corner.row, columns = across.outputs - corner.column;
      const Index place = out.start_of(corner.entry, corner.row, corner.column);
      for (Index filter = 0; filter < ending.filters; filter += kWidth) {
        const auto transform_sums = [&](auto put) __attribute__((always_inline)) {
          Cursor<const float> terms{sums + at * kPanel + filter, sum_step};
          // The terms come column by column, so the transform has its two directions the other way round.
          transform(
              Kind::outputs, [&](Index, Index) __attribute__((always_inline)) { return load(terms.next()); },
              [&](Index j, Index i, Floats value) __attribute__((always_inline)) {
                // Each term reaches at least one of the corners.
                if (i % (Kind::kOutputs - 1) == 0 && j % (Kind::kOutputs - 1) == 0) total += value;
                put(i, j, value);
              });
        };
        if (filter + kWidth <= ending.filters) {
          transform_sums([&](Index i, Index j, Floats value) __attribute__((always_inline)) {
            if (i < rows && j < columns) ending.write_vector(place + i * row_step + j * pixel_step, filter, value);
          });
          continue;
        }
        Floats values[Kind::kOutputs][Kind::kOutputs];
        transform_sums([&](Index i, Index j, Floats value) __attribute__((always_inline)) { values[i][j] = value; });
        for (Index i = 0; i < std::min(rows, Kind::kOutputs); ++i) {
          for (Index j = 0; j < std::min(columns, Kind::kOutputs); ++j) {
            ending.write_rest(place + i * row_step + j * pixel_step, filter, values[i][j]);
          }
        }
      }
    });
    return std::isfinite(sum_of_lanes(total));
  }

  std::unique_ptr<Kernel> direct_;
  Squares squares_;
  FilterPacker one_, several_;  // of so many channels
  Index chunks_, panels_, band_, term_step_, sum_step_;
  Index term_rows_[kMostSquares], sum_rows_[kMostSquares];
};

// In multiply-adds. A weight that comes from memory takes as long as this many uses of it.
constexpr Index kUsesToHideMemory = 12;

// `transforming` is the cost of one transform of a square's pixels or sums, for one channel, or of one filter.
Index cost_with(const Problem& problem, Index outputs, Index transforming, bool is_packed_ahead) {
  const Index squares = Squares(problem, outputs).count, terms = (outputs + 2) * (outputs + 2);
  const Index per_filter = terms * std::max(squares, kUsesToHideMemory) + (is_packed_ahead ? 0 : transforming);
  return problem.channels * problem.filters * per_filter +
         squares * (problem.channels + problem.filters) * transforming;
}

}  // namespace

std::unique_ptr<Kernel> winograd_method(const Request& request, const Problem& problem) {
  if (!Squares::suit(problem)) return nullptr;
  const bool is_packed_ahead = !request.has_rival;  // as an exported program's weights mostly are
  const Index direct = 9 * problem.channels * problem.filters * std::max(problem.pixels(), kUsesToHideMemory);
  const Index small = cost_with(problem, 2, 80, is_packed_ahead), large = cost_with(problem, 4, 240, is_packed_ahead);
  if (problem.allows_large_squares && large < std::min(small, direct)) {
    return std::make_unique<Winograd<LargeSquares>>(request, problem);
  }
  return small < direct ? std::make_unique<Winograd<SmallSquares>>(request, problem) : nullptr;
}

}  // namespace fastexec::channels_last
