// The method of "int8_linear" for several rows of quantized activations. It packs the weight, a panel at a time unless
// the runtime keeps the packed form, and so has no lanes to add up. arch/int8_panels.h has the inner loops.

#include <array>

#include "arch/int8_panels.h"
#include "int8/linear.h"

namespace fastexec::int8 {
namespace {

constexpr Index kWidth = kLanes<float>;
// The activations of so many rows stay in L2 while the panels pass over them.
constexpr Index kMostRows = 96, kMostTiles = kMostRows / kTileRows;
// For fewer rows, the method of linear.cpp is as fast.
constexpr Index kFewestRows = 14, kFewestRowsIfPacked = 5;
// A bundle is as long as keeps the mean magnitude of the activations, times its vectors, below this. Then few sums of
// twice as many activations exceed 255.
constexpr Index kBundleMagnitude = 100, kLongestBundle = 16;

// Packs the first `count` columns, or repeats the last of fewer. Beyond the depth, the activations are 0.
[[maybe_unused]] void pack_panel(uint8_t* panel, const int8_t* first, Index stride, Index count, Index depth,
                                 Index padded) {
  for (Index column = 0; column < kPanel; column += kWidth) {
    const int8_t* lines[kWidth];
    FASTEXEC_UNROLL for (Index lane = 0; lane < kWidth; ++lane) lines[lane] =
        first + std::min(column + lane, count - 1) * stride;
    const auto pack_four = [&](Index k, auto address) __attribute__((always_inline)) {
      Vec<float> quartets[4];
      FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) {
        quartets[i] = products::gather_quads<float>(
            [&](Index quad) { return reinterpret_cast<const float*>(address(4 * quad + i)); });
      }
      products::transpose_quads(quartets);
      FASTEXEC_UNROLL for (Index i = 0; i < 4; ++i) {
        store(panel + (k + 4 * i) * kPanel + 4 * column, (Vec<uint8_t>)quartets[i] ^ 0x80);
      }
    };
    Index k = 0;
    for (; k + 16 <= depth; k += 16) pack_four(k, [&](Index lane) { return lines[lane] + k; });
    for (; k < padded; k += 16) {
      int8_t ends[kWidth][16] = {};
      for (Index lane = 0; lane < kWidth && k < depth; ++lane) std::memcpy(ends[lane], lines[lane] + k, depth - k);
      pack_four(k, [&](Index lane) { return ends[lane]; });
    }
  }
}

template <typename Way>
class Packed final : public Kernel, Operands {
  // One thread's scratch memory.
  struct Space {
    uint8_t* panel;
    int8_t* activations;
    int16_t* corrections;
    uint32_t *sums, *excess;
    float *row, *row_scales, *column_scales, *bias;
    Outlier *outliers, **outliers_by_row;
    Index bytes;
  };

 public:
  Packed(const Request& request, const Operands& operands)
      : Operands(operands), padded_(round_up(depth, kVectorBytes)) {
    const Index effort = products::effort_of({rows, columns, depth}) / 2;
    team_ = products::team_for(request, effort);
    bands_ = ceil_div(rows, kMostRows);
    pack_ = x.dtype == DType::kInt8 ? nullptr : products::row_packer<float>(x.dtype);
    part_bytes_ = space_at(nullptr).bytes;
    scratch_bytes = team_.parts * part_bytes_;
    work = effort / 4;
  }

  Packing packing() const override { return {2, round_up(columns, kPanel) * padded_, {columns, depth, weight_stride}}; }

  void pack(char* packed, const char* weight) const noexcept override {
    for (Index column = 0; column < columns; column += kPanel) {
      pack_from(reinterpret_cast<uint8_t*>(packed) + column * padded_, weight, column);
    }
  }

  bool run(char* const* data, char* scratch) const noexcept override { return run_packed(data, scratch, nullptr); }

  bool run_packed(char* const* data, char* scratch, const char* packed) const noexcept override {
    // Threads take whole bands of rows if there are many. Else each quantizes all rows, and takes some of the columns.
    const Index pieces = bands_ >= 4 * team_.parts ? 1 : team_.parts;
    const Index piece = round_up(ceil_div(columns, pieces), kPanel);
    team_.share(pieces * bands_, [&](int part, Index begin, Index end) {
      const Space space = space_at(scratch + part * part_bytes_);
      for (Index task = begin; task < end; ++task) {
        const Index band = task % bands_, row = rows * band / bands_, column = task / bands_ * piece;
        if (column >= columns) return;
        run_band(data, packed, space, row, rows * (band + 1) / bands_ - row, column, std::min(column + piece, columns));
      }
    });
    return true;
  }

 private:
  Space space_at(char* scratch) const {
    Space space{};
    const auto take = [&]<typename T>(T*& place, Index count) {
      if (scratch) place = reinterpret_cast<T*>(scratch + space.bytes);
      space.bytes += round_up(count * sizeof(T), kCacheLine);
    };
    const Index height = ceil_div(rows, bands_);
    take(space.panel, kPanel * padded_);
    take(space.activations, height * padded_);
    take(space.corrections, Way::kHasBundles ? height * padded_ / 2 : 0);
    take(space.sums, height * kSumsStride);
    take(space.excess, kMostRows);
    take(space.row, padded_);
    take(space.row_scales, kMostRows);
    take(space.column_scales, kSumsStride);
    take(space.bias, kSumsStride);
    take(space.outliers_by_row, kMostRows + 1);
    take(space.outliers, Way::kHasBundles ? height * padded_ : 0);
    return space;
  }

  void pack_from(uint8_t* panel, const char* weight, Index column) const {
    const int8_t* const first = reinterpret_cast<const int8_t*>(weight) + column * weight_stride;
    pack_panel(panel, first, weight_stride, columns - column, depth, padded_);
  }

  void run_band(char* const* data, const char* packed, const Space& space, Index first_row, Index height, Index begin,
                Index end) const {
    static constexpr auto kByRows = []<size_t... Less>(std::index_sequence<Less...>) {
      return std::array{Way::template multiply<Less + 1>...};
    }(std::make_index_sequence<kTileRows>{});
    row_scales.fetch(space.row_scales, data, first_row, height, 1);
    space.outliers_by_row[0] = space.outliers;
    // The tiles have nearly equal heights, since a low tile is a slow one.
    const Index count = ceil_div(height, kTileRows);
    Index starts[kMostTiles + 1] = {}, prefetches = 0;
    Tile tiles[kMostTiles];
    for (Index at = 0; at < count; ++at) {
      starts[at + 1] = height * (at + 1) / count;
      tiles[at] = quantize_tile(space, data[1] + x.bytes_to(first_row, 0), starts[at], starts[at + 1]);
      prefetches += 2 * kWidth * ceil_div(padded_ / kVectorBytes, tiles[at].bundle);
    }
    const Index step = std::min(ceil_div(kPanel * padded_, prefetches), kCacheLine);
    for (Index block = begin; block < end; block += kSumsStride) {
      const Index width = std::min(kSumsStride, end - block);
      for (Index column = block; column < block + width; column += kPanel) {
        const uint8_t* const panel = packed ? reinterpret_cast<const uint8_t*>(packed) + column * padded_ : space.panel;
        if (!packed) pack_from(space.panel, data[2], column);
        Lookahead ahead{packed ? packed + (column + kPanel) * padded_ : data[2] + (column + kPanel) * weight_stride,
                        step};
        for (Index at = 0; at < count; ++at) {
          kByRows[starts[at + 1] - starts[at] - 1](space.sums + starts[at] * kSumsStride + column - block, tiles[at],
                                                   panel, ahead);
        }
      }
      column_scales.fetch(space.column_scales, data, block, width, 1);
      bias.fetch(space.bias, data, block, width, -0.f);
      const Results<uint32_t> results{space.sums, space.excess, space.row_scales, space.column_scales,
                                      space.bias, kSumsStride,  height,           width};
      results.write_to(data[0] + out.bytes_to(first_row, block), out);
    }
  }

  Tile quantize_tile(const Space& space, const char* first, Index begin, Index end) const {
    Index largest_total = 1;
    for (Index row = begin; row < end; ++row) {
      fetch_row(space.row, padded_, first + x.bytes_to(row, 0), *this, pack_);
      const RowQuantizer quantize(space.row, padded_, *this, space.row_scales[row]);
      int8_t* const to = space.activations + row * padded_;
      const float* const values = space.row;
      Vec<uint32_t> total{};
      for (Index k = 0, padded = padded_; k < padded; k += kVectorBytes) {
        Vec<int32_t> parts[4];
        FASTEXEC_UNROLL for (Index at = 0; at < 4; ++at) {
          const Vec<int32_t> whole = parts[at] = quantize(values + k + at * kWidth);
          total += (Vec<uint32_t>)(Way::kHasBundles ? (whole < 0 ? -whole : whole) : whole);
        }
        store(to + k, as_bytes(parts));
      }
      space.excess[row] = Way::kHasBundles ? 0 : 128 * sum_of_lanes(total);
      largest_total = std::max<Index>(largest_total, sum_of_lanes(total));
    }
    Tile tile{space.activations + begin * padded_, padded_, 1, space.corrections + begin * padded_ / 2,
              space.outliers_by_row + begin};
    if constexpr (Way::kHasBundles) {
      const Index vectors = padded_ / kVectorBytes;
      const Index longest = std::clamp<Index>(kBundleMagnitude * depth / largest_total, 1, kLongestBundle);
      tile.bundle = ceil_div(vectors, ceil_div(vectors, longest));
      for (Index row = begin; row < end; ++row) {
        int16_t* const corrections = space.corrections + begin * padded_ / 2 + (row - begin) * kLanes<int16_t>;
        bundle_row(space, row, tile.bundle, corrections, (end - begin) * kLanes<int16_t>);
      }
    }
    return tile;
  }

  // Takes the outliers out of a row, and writes a vector of corrections for each `bundle` of its vectors.
  void bundle_row(const Space& space, Index row, Index bundle, int16_t* corrections, Index corrections_step) const {
    int8_t* const activations = space.activations + row * padded_;
    Outlier* outlier = space.outliers_by_row[row];
    for (Index first = 0; first < padded_; first += bundle * kVectorBytes, corrections += corrections_step) {
      const Index end = std::min(first + bundle * kVectorBytes, padded_);
      Vec<int16_t> sums{}, magnitudes{}, breaks_rule{};
      for (Index k = first; k < end; k += kVectorBytes) {
        const Vec<int8_t> values = load(activations + k), ones = Vec<int8_t>{} + 1;
        const Vec<int16_t> pairs = Way::pairs((Vec<uint8_t>)ones, values);
        sums += pairs, breaks_rule |= (pairs > 128) | (pairs < -128);
        magnitudes += Way::pairs(values < 0 ? -(Vec<uint8_t>)values : (Vec<uint8_t>)values, ones);
      }
      store(corrections, (Vec<int16_t>)(-(Vec<uint16_t>)sums * 128));
      for (uint64_t lanes = Way::lanes_of(breaks_rule | (magnitudes > 255)); lanes; lanes &= lanes - 1) {
        const Index lane = __builtin_ctzll(lanes) / 2;
        const int taken = take_outliers(activations, first + 2 * lane, end, magnitudes[lane], outlier);
        corrections[lane] += 128 * taken;
        space.excess[row] += 128 * taken;
      }
    }
    space.outliers_by_row[row + 1] = outlier;
  }

  // Makes the pairs at `first`, and at each vector after it, keep the rules. Returns the sum of what it takes out.
  static int take_outliers(int8_t* activations, Index first, Index end, int magnitude, Outlier*& outlier) {
    int taken = 0;
    const auto take = [&](Index k) {
      const int value = std::exchange(activations[k], 0);
      *outlier++ = {uint32_t{uint8_t(value)} << k % 4 * 8, uint32_t(k / 4 * 4 * kPanel)};
      taken += value, magnitude -= std::abs(value);
    };
    const auto larger = [&](Index a, Index b) { return std::abs(activations[a]) > std::abs(activations[b]) ? a : b; };
    for (Index k = first; k < end; k += kVectorBytes) {
      if (std::abs(activations[k] + activations[k + 1]) > 128) take(larger(k, k + 1));
    }
    while (magnitude > 255) {
      Index largest = first;
      for (Index k = first; k < end; k += kVectorBytes) largest = larger(largest, larger(k, k + 1));
      take(largest);
    }
    return taken;
  }

  Team team_;
  products::Pack<float> pack_;
  Index padded_, bands_, part_bytes_;
};

template <typename Way>
std::unique_ptr<Kernel> if_it_repays(const Request& request, const Operands& operands) {
  const bool is_packed_ahead = !request.has_rival;  // as an exported program's weights mostly are
  const bool repays =
      operands.rows >= (is_packed_ahead ? kFewestRowsIfPacked : kFewestRows) && operands.columns >= kPanel;
  return repays && operands.depth < 1 << 17 ? std::make_unique<Packed<Way>>(request, operands) : nullptr;
}

}  // namespace

std::unique_ptr<Kernel> packed_method([[maybe_unused]] const Request& request,
                                      [[maybe_unused]] const Operands& operands) {
#ifdef FASTEXEC_HAS_QUARTETS
  if (Quartets::is_available()) return if_it_repays<InWords>(request, operands);
#endif
#ifdef FASTEXEC_HAS_PAIRS
  return if_it_repays<InHalves>(request, operands);
#else
  return nullptr;
#endif
}

}  // namespace fastexec::int8
