// The kernel "channels_last_convolution": out = clamp(BatchNorm(convolution(x, weight) + bias) + residual), in float32,
// on images whose channels are contiguous. It takes all such sizes but 0, so it needs no other way to run. It may be
// transposed, and is then also the gradient of a convolution's input.
//
// Its operands are out, x and the weight, which may have any strides, and then those of convolution/epilogue.h. Its
// ints are stride, padding and dilation, each down and across; the number of groups; whether it is transposed; a bit
// for each optional operand that is left out; and whether it may use the large squares of winograd.h. Its floats are
// BatchNorm's eps and the two bounds.

#include "channels_last/convolution.h"

namespace fastexec::channels_last {
namespace {

// Weights of up to kSmallWeights stay in L1, beside a small box. Larger ones pass over a box that stays in L2, and that
// has enough pixels to repay reading them.
constexpr Index kSmallWeights = 24 << 10, kSmallBoxBytes = 12 << 10, kBoxBytes = 192 << 10;
constexpr Index kFewestInSmallBox = 72, kFewestInBox = 96, kMostInBox = 1536;

// Each output is the sum of its products, as the definition has it. A packed panel has a row for each tap and channel.
class Direct final : public Method {
 public:
  Direct(const Request& request, const Problem& problem)
      : Method(problem, 0),
        rows_(stretches_of(down, is_transposed)),
        columns_(stretches_of(across, is_transposed)),
        depth_(taps() * channels),
        panels_(ceil_div(filters, kPanel)) {
    std::vector<Index> sources;
    for (Index row = 0; row < depth_; ++row) {
      const Index tap = row / channels;
      sources.push_back(weight.offset_of(row % channels, tap / across.taps, tap % across.taps));
    }
    packer_ = FilterPacker(sources, weight.filter_stride);
    for (const Stretch& row : rows_) {
      for (const Stretch& column : columns_) runs_.push_back(runs_of(row, column));
    }
    const Index packed_floats = groups * round_up(filters, kWidth) * depth_;
    const Index spread = is_transposed ? 1 : std::min(down.stride, down.taps) * std::min(across.stride, across.taps);
    const Index pixel_bytes = groups * (channels * spread + filters) * sizeof(float);
    const bool is_small = packed_floats * Index{sizeof(float)} <= kSmallWeights && runs_.size() == 1;
    const Index wanted = is_small ? std::max(kSmallBoxBytes / pixel_bytes, kFewestInSmallBox)
                                  : std::max(kBoxBytes / pixel_bytes, kFewestInBox);
    const Index phases = is_transposed ? std::min<Index>(down.stride * across.stride, 16) : 1;
    boxes_ = Boxes(batch, down.outputs, across.outputs, std::min(wanted * phases, kMostInBox));
    team_ = products::team_for(request, effort());
    work = effort() / 4;
    const Index table_bytes = (2 * boxes_.most_pixels + runs_.size()) * sizeof(Index);
    set_memory(kPanel * depth_ * sizeof(float) + table_bytes, packed_floats,
               is_worth_packing_first(packed_floats, boxes_.count));
  }

  void pack(char* packed, const char* weights) const noexcept override {
    for (Index index = 0; index < groups * panels_; ++index) {
      const Panel panel = panel_at(index);
      pack_panel(reinterpret_cast<float*>(packed) + panel.packed, weights, panel);
    }
  }

  bool run_packed(char* const* data, char* scratch, const char* packed) const noexcept override {
    float* const factors = reinterpret_cast<float*>(scratch);
    find_factors(factors, data);
    share(boxes_.count, groups * panels_, [&](int part, Index box, Range panels) {
      float* const own = reinterpret_cast<float*>(space_of(part, scratch));
      Index* const inputs = reinterpret_cast<Index*>(own + kPanel * depth_);
      Index *const places = inputs + boxes_.most_pixels, *const counts = places + boxes_.most_pixels;
      list_pixels(boxes_[box], inputs, places, counts);
      for (Index index = panels.begin; index < panels.end; ++index) {
        const Panel panel = panel_at(index);
        const Ending end = ending(data, factors, panel.group * filters + panel.first, panel.filters);
        const float* const image = reinterpret_cast<const float*>(data[1]) + panel.group * channels;
        Sweep tiles{0, panel.vectors, image, inputs, own, {}, nullptr, places, false, &end};
        if (packed) {
          tiles.b = reinterpret_cast<const float*>(packed) + panel.packed;
          tiles.ahead = tiles.b + panel.vectors * kWidth * depth_;
        } else {
          pack_panel(own, data[2], panel);
          tiles.ahead = source_of(data[2], panel) + panel.filters * weight.filter_stride;
        }
        for (size_t region = 0; region < runs_.size(); ++region) {
          if ((tiles.rows = counts[region]) == 0) continue;
          tiles.runs = runs_[region];
          sweep(tiles);
          tiles.a_rows += tiles.rows, tiles.sum_rows += tiles.rows;
        }
      }
    });
    return true;
  }

 private:
  struct Panel {
    Index group, first, filters, vectors;
    Index packed;  // where it begins in the packed weight
  };

  Panel panel_at(Index index) const {
    const Index group = groups == 1 ? 0 : index / panels_, first = (index - group * panels_) * kPanel;
    const Index count = std::min(kPanel, filters - first);
    return {group, first, count, ceil_div(count, kWidth), (group * round_up(filters, kWidth) + first) * depth_};
  }

  const float* source_of(const char* weights, const Panel& panel) const {
    return reinterpret_cast<const float*>(weights) + panel.group * weight.group_stride +
           panel.first * weight.filter_stride;
  }

  void pack_panel(float* to, const char* weights, const Panel& panel) const {
    for (Index at = 0; at < panel.filters; at += kWidth) {
      const float* const from = source_of(weights, panel) + at * weight.filter_stride;
      packer_.pack(to + at, panel.vectors * kWidth, from, panel.filters - at);
    }
  }

  // A *region* is the outputs of one stretch of rows and one of columns. Its taps that are adjacent make one run.
  std::vector<Run> runs_of(const Stretch& row, const Stretch& column) const {
    std::vector<Run> runs;
    for (const Stretch::Tap i : row.taps) {
      for (const Stretch::Tap j : column.taps) {
        const Run run{x.start_of(0, i.distance, j.distance), (i.index * across.taps + j.index) * channels, channels};
        Run* const last = runs.empty() ? nullptr : &runs.back();
        if (last && last->a + last->length == run.a && last->b + last->length == run.b) {
          last->length += channels;
        } else {
          runs.push_back(run);
        }
      }
    }
    return runs;
  }

  // Lists the outputs of a box region by region: where each reads and writes, and how many each region has.
  void list_pixels(const Box& box, Index* inputs, Index* places, Index* counts) const {
    for (const Stretch& row : rows_) {
      const Range lines = steps_into(box.rows, row.output, row.output_step).within(row.numbers);
      for (const Stretch& column : columns_) {
        const Range pixels = steps_into(box.columns, column.output, column.output_step).within(column.numbers);
        if ((*counts++ = box.entries.size() * lines.size() * pixels.size()) == 0) continue;
        const Index input_step = column.input_step * x.pixel_step, place_step = column.output_step * out.pixel_step;
        for (Index entry = box.entries.begin; entry < box.entries.end; ++entry) {
          for (Index line = lines.begin; line < lines.end; ++line) {
            const Index input = x.start_of(entry, line * row.input_step, 0);
            const Index place = out.start_of(entry, row.output + line * row.output_step, column.output);
            for (Index n = pixels.begin; n < pixels.end; ++n) {
              *inputs++ = input + n * input_step, *places++ = place + n * place_step;
            }
          }
        }
      }
    }
  }

  std::vector<Stretch> rows_, columns_;
  std::vector<std::vector<Run>> runs_;  // by region
  FilterPacker packer_;
  Boxes boxes_;
  Index depth_, panels_;  // of one group
};

bool read_weight(const Layout& weight, Problem& problem) {
  const Index* strides = weight.strides;
  const int of_filters = problem.is_transposed, of_channels = !problem.is_transposed;
  const Index outer = problem.is_transposed ? problem.channels : problem.filters;
  const Index inner = problem.is_transposed ? problem.filters : problem.channels;
  problem.weight = {0, outer * strides[0], strides[of_filters], strides[of_channels], strides[2], strides[3]};
  if (problem.is_transposed && problem.down.stride == 1 && problem.across.stride == 1) {
    // That is a plain convolution with the taps in reverse.
    problem.is_transposed = false;
    problem.weight.origin = problem.weight.offset_of(0, problem.down.taps - 1, problem.across.taps - 1);
    problem.weight.row_stride *= -1, problem.weight.column_stride *= -1;
    for (Axis* axis : {&problem.down, &problem.across})
      axis->padding = (axis->taps - 1) * axis->dilation - axis->padding;
  }
  return weight.sizes[0] == problem.groups * outer && weight.sizes[1] == inner;
}

std::unique_ptr<Kernel> prepare_convolution(const Request& request) {
  if (request.operand_count < 3 || request.int_count != 10 || request.float_count != 3) return nullptr;
  const Layout* const operands = request.operands;
  Problem problem{};
  problem.is_transposed = request.ints[7], problem.allows_large_squares = request.ints[9];
  if (!problem.Geometry::read_from(request, operands[0], operands[1], operands[2])) return nullptr;
  if (!problem.Epilogue::read_from(request) || !read_weight(operands[2], problem)) return nullptr;
  if (auto kernel = depthwise_method(request, problem)) return kernel;
  if (auto kernel = winograd_method(request, problem)) return kernel;
  return direct_method(request, problem);
}

const Registration convolution("channels_last_convolution", prepare_convolution);

}  // namespace

std::unique_ptr<Kernel> direct_method(const Request& request, const Problem& problem) {
  return std::make_unique<Direct>(request, problem);
}

}  // namespace fastexec::channels_last
