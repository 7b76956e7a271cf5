// The kernel "planar_convolution": out = clamp(BatchNorm(convolution(x, weight) + bias) + residual), in float32, on
// images whose rows are contiguous. It takes all such sizes but 0, so it needs no other way to run.
//
// Its operands are out, x and the weight, and then those of convolution/epilogue.h. Its ints are stride, padding and
// dilation, each down and across; the number of groups; whether it is transposed; and a bit for each optional operand
// that is left out. Its floats are BatchNorm's eps and the two bounds.
//
// A transposed convolution must have one group, no padding, no residual, and its filter's size as its stride.

#include "planar/convolution.h"

namespace fastexec::planar {

namespace {

// A band stays in L2, and the block of it over which all filters pass stays in L1 if the channels are few enough.
constexpr Index kBandBytes = 192 << 10, kBlockBytes = 16 << 10;
// Fewer positions would not repay reading the weights.
constexpr Index kShortestBand = 192, kShortestBlock = 96, kLongestBlock = 512;

// Each output is the sum of its products, as the definition has it.
class Direct final : public Kernel, Problem {
 public:
  Direct(const Request& request, const Problem& problem) : Problem(problem) {
    // A long reach, as with dilation, means many dropped outputs in each row. Many filters then repay a larger copy.
    const Index reach = Sampling(across).reach;
    const bool is_wasteful = down.outputs > 1 && 8 * reach > across.outputs && reach * filters > 16 * across.outputs;
    const Sampling rows(down), columns(across, is_wasteful);
    const Index position_bytes = channels * rows.count() * columns.count() * sizeof(float);
    const Index band_bytes = rows.reach > 0 && (filters > 1 || Depthwise::suits(problem)) ? kBandBytes : kBlockBytes;
    bands_ = bands_of(down, across, columns, std::max(kShortestBand, band_bytes / position_bytes));
    const Index positions = bands_.positions(bands_.largest);
    const Index longest = filters == 1 ? 2 * kLongestBlock : kLongestBlock;
    const Index wanted = std::clamp(kBlockBytes / position_bytes, kShortestBlock, longest);
    block_ = round_up(even_piece(positions, wanted * 3 / 2), 4 * kWidth);
    for (Index channel = 0; channel < channels; ++channel) {
      for (Index i = 0; i < down.taps; ++i) {
        for (Index j = 0; j < across.taps; ++j)
          offsets_.push_back(channel * bands_.channel_step + bands_.offset_of(i, j));
      }
    }
    if (Depthwise::suits(problem)) depthwise_.emplace(problem);
    team_ = products::team_for(request, effort());
    part_floats_ = channels * bands_.channel_step + kTileFilters * block_ + 16;
    scratch_bytes = factor_bytes() + team_.parts * part_floats_ * sizeof(float);
    work = effort() / 4;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    float* const factors = reinterpret_cast<float*>(scratch);
    find_factors(factors, data);
    share(team_, bands_, [&](int part, Index entry, const Area& area, Index group, Index begin, Index end) {
      float* const band = reinterpret_cast<float*>(scratch + factor_bytes()) + part * part_floats_;
      float* const sums = band + channels * bands_.channel_step;
      const float* const weights = reinterpret_cast<const float*>(data[2]);
      if (depthwise_ && depthwise_->run(*this, data[1], x.start_of(entry, group), weights + group * filter_stride,
                                        ending(data, factors, entry, group), area)) {
        return;
      }
      bands_.fill(band, x, data[1], x.start_of(entry, group * channels), channels, area);
      Sweep tile{sums, nullptr, nullptr, offsets_.data(), depth(), 0, block_, filter_stride, depth_stride};
      // Whether the positions of the band follow each other in the output, too.
      const bool is_seamless = area.rows == 1 || (bands_.pitch == area.columns && bands_.pitch == out.row_step);
      Ending endings[kTileFilters];
      for (Index first = 0, positions = bands_.positions(area); first < positions; first += block_) {
        const Run run{area, first ? first / bands_.pitch : 0, first, std::min(first + block_, positions)};
        tile.inputs = band + first;
        tile.positions = run.end - first;
        tile.endings = is_seamless && block() == 1 && tile.positions >= kWidth ? endings : nullptr;
        tile.place = area.row * out.row_step + area.column + first;
        each_tile(begin, end, [&](Index filter, Index count) {
          tile.weights = weights + filter * filter_stride;
          tile.ahead = reinterpret_cast<const char*>(tile.weights + count * filter_stride);
          for (Index f = 0; f < count; ++f) {
            endings[f] = ending(data, factors, entry, block() == 1 ? filter + f : (filter + f) / block());
          }
          sweep(tile, count);
          for (Index f = 0; f < count && !tile.endings; ++f) {
            const float* const own = sums + f * block_;
            block() == 1 ? finish(endings[f], own, run) : finish_spread(endings[f], own, run, filter + f);
          }
        });
      }
    });
    return true;
  }

 private:
  // The positions of a band from `begin`, which is in its row `row`, up to `end`.
  struct Run {
    Area area;
    Index row, begin, end;
  };

  // Calls visit(row, column, place in the run, count) for each piece of an output row.
  FASTEXEC_INLINE void each_piece(const Run run, auto visit) const {
    const Index pitch = bands_.pitch;
    for (Index row = run.row, start = row * pitch; start < run.end; ++row, start += pitch) {
      const Index begin = std::max(start, run.begin), end = std::min(start + run.area.columns, run.end);
      if (begin < end) visit(run.area.row + row, run.area.column + begin - start, begin - run.begin, end - begin);
    }
  }

  __attribute__((flatten)) void finish(const Ending ending, const float* sums, const Run& run) const {
    const Index row_step = out.row_step;
    each_piece(run, [&](Index row, Index column, Index at, Index count) __attribute__((always_inline)) {
      ending.write_run(row * row_step + column, sums + at, count);
    });
  }

  // For a transposed convolution, each of whose filters writes one place in every block.
  void finish_spread(const Ending ending, const float* sums, const Run& run, Index filter) const {
    const Index i = filter % block() / block_columns, j = filter % block_columns, step = block_columns;
    each_piece(run, [&](Index row, Index column, Index at, Index count) {
      float* to = ending.out + (row * block_rows + i) * out.row_step + column * step + j;
      for (Index done = 0; done < count; done += kWidth) {
        const Floats values = ending.clamped(ending.scaled(load(sums + at + done)));
        for (Index lane = 0; lane < std::min(kWidth, count - done); ++lane, to += step) write(to, values[lane]);
      }
    });
  }

  Bands bands_;
  std::optional<Depthwise> depthwise_;
  std::vector<Index> offsets_;
  Team team_;
  Index block_, part_floats_;
};

bool read_plain(const Request& request, Problem& problem) {
  const Layout &out = request.operands[0], &x = request.operands[1], &weight = request.operands[2];
  const Index* ints = request.ints;
  const auto axis = [&](int at) {
    return Axis{x.sizes[2 + at], out.sizes[2 + at], weight.sizes[2 + at], ints[at], ints[2 + at], ints[4 + at]};
  };
  problem.down = axis(0), problem.across = axis(1);
  problem.channels = weight.sizes[1], problem.filters = weight.sizes[0] / problem.groups;
  problem.filter_stride = weight.strides[0], problem.depth_stride = 1;
  if (!problem.down.is_valid() || !problem.across.is_valid()) return false;
  // Where each output depends on one pixel alone, an image whose rows follow each other is one long row.
  const auto is_flat = [](const Layout& image) { return image.sizes[2] == 1 || image.strides[2] == image.sizes[3]; };
  if (problem.down.is_pointwise() && problem.across.is_pointwise() && is_flat(x) && is_flat(out)) {
    const Index pixels = x.sizes[2] * x.sizes[3];
    problem.down = {1, 1, 1, 1, 0, 1}, problem.across = {pixels, pixels, 1, 1, 0, 1};
  }
  return weight.sizes[0] == out.sizes[1] && weight.sizes[0] % problem.groups == 0;
}

bool read_transposed(const Request& request, Problem& problem) {
  const Layout &out = request.operands[0], &x = request.operands[1], &weight = request.operands[2];
  for (int at = 0; at < 2; ++at) {
    const Index taps = weight.sizes[2 + at];
    if (request.ints[at] != taps || request.ints[2 + at] != 0 || request.ints[4 + at] != 1) return false;
    if (out.sizes[2 + at] != x.sizes[2 + at] * taps) return false;
  }
  problem.down = {x.sizes[2], x.sizes[2], 1, 1, 0, 1}, problem.across = {x.sizes[3], x.sizes[3], 1, 1, 0, 1};
  problem.block_rows = weight.sizes[2], problem.block_columns = weight.sizes[3];
  problem.channels = weight.sizes[0], problem.filters = weight.sizes[1] * problem.block();
  problem.filter_stride = 1, problem.depth_stride = weight.strides[0];
  return problem.groups == 1 && weight.sizes[1] == out.sizes[1] && !problem.operands[Problem::kResidual];
}

std::unique_ptr<Kernel> prepare_convolution(const Request& request) {
  if (request.operand_count < 3 || request.int_count != 9 || request.float_count != 3) return nullptr;
  const Layout &out = request.operands[0], &x = request.operands[1], &weight = request.operands[2];
  if (!Image::describes(out) || !Image::describes(x) || !Image::describes(weight)) return nullptr;
  if (!products::filters_are_dense(weight, false) || request.ints[6] < 1) return nullptr;
  Problem problem{};
  problem.batch = x.sizes[0], problem.groups = request.ints[6];
  problem.x = Image(x), problem.out = Image(out);
  if (!problem.read_from(request)) return nullptr;
  if (!(request.ints[7] ? read_transposed(request, problem) : read_plain(request, problem))) return nullptr;
  if (out.sizes[0] != problem.batch || x.sizes[1] != problem.groups * problem.channels) return nullptr;
  return with_winograd(request, problem, std::make_unique<Direct>(request, problem));
}

const Registration convolution("planar_convolution", prepare_convolution);

}  // namespace
}  // namespace fastexec::planar
