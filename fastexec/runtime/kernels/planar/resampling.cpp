// Kernels that make each pixel of a float32 image from a row and a column of another, or from two of each. They differ
// only in the tables that say which. Their operands are out and x, whose rows or whose channels are
// contiguous.
//
// "upsample_nearest"    out is a whole multiple of x in each direction
// "upsample_linear"     its int says whether the corners are aligned
// "pad_reflecting"      its ints are the padding above and to the left
// "pad_replicating"     likewise

#include "channels_last/geometry.h"
#include "planar/band.h"

namespace fastexec::planar {
namespace {

enum class Method { kNearest, kLinear, kReflecting, kReplicating };

// For each output along one axis, the input that it takes. If it blends, also a second one and the share of that.
struct Table {
  std::vector<int32_t> first, second;
  std::vector<float> share;

  // The positions are computed in float, as ATen does, since their rounding shows in the results.
  Table(Method method, Index inputs, Index outputs, Index setting) {
    const bool aligns = method == Method::kLinear && setting;
    const float scale = aligns ? float(inputs - 1) / std::max<Index>(outputs - 1, 1) : float(inputs) / outputs;
    for (Index at = 0; at < outputs; ++at) {
      if (method == Method::kLinear) {
        const float position = aligns ? scale * at : std::max(scale * (at + 0.5f) - 0.5f, 0.f);
        first.push_back(std::min<Index>(position, inputs - 1));
        second.push_back(std::min<Index>(first.back() + (inputs != outputs), inputs - 1));
        share.push_back(std::clamp(position - first.back(), 0.f, 1.f));
      } else if (method == Method::kNearest) {
        first.push_back(at * inputs / outputs);
      } else {
        const Index wanted = at - setting, nearest = std::clamp<Index>(wanted, 0, inputs - 1);
        first.push_back(method == Method::kReflecting ? 2 * nearest - wanted : nearest);
      }
    }
  }

  bool stays_within(Index inputs) const {
    return std::all_of(first.begin(), first.end(), [=](Index each) { return each >= 0 && each < inputs; });
  }
};

class Resampling final : public Kernel {
 public:
  Resampling(const Request& request, Table down, Table across)
      : out_(request.operands[0]), x_(request.operands[1]), down_(std::move(down)), across_(std::move(across)) {
    const Layout& out = request.operands[0];
    channels_ = out.sizes[1], planes_ = out.sizes[0] * channels_, width_ = out.sizes[3];
    // The longest run of columns that is a plain copy: for padding, the image itself.
    for (Index begin = 0, end; begin < width_; begin = end) {
      for (end = begin + 1; end < width_ && across_.first[end] == across_.first[end - 1] + 1;) ++end;
      if (end - begin > std::max(run_end_ - run_begin_, kWidth)) run_begin_ = begin, run_end_ = end;
    }
    work = 2 * out.numel();
    team_ = products::team_for(request, 4 * work);
    line_floats_ = round_up(width_, 16);
    scratch_bytes = team_.parts * 2 * line_floats_ * sizeof(float);
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    team_.share(planes_, [&](int part, Index begin, Index end) {
      for (Index plane = begin; plane < end; ++plane) {
        float* to = reinterpret_cast<float*>(data[0]) + out_.start_of(plane / channels_, plane % channels_);
        const float* from = reinterpret_cast<const float*>(data[1]) + x_.start_of(plane / channels_, plane % channels_);
        down_.share.empty() ? pick(to, from)
                            : blend(to, from, reinterpret_cast<float*>(scratch) + part * 2 * line_floats_);
      }
    });
    return true;
  }

 private:
  void pick(float* to, const float* plane) const {
    const int32_t* const columns = across_.first.data();
    const Index begin = run_begin_, end = run_end_, width = width_;
    for (size_t row = 0; row < down_.first.size(); ++row, to += out_.row_step) {
      if (row > 0 && down_.first[row] == down_.first[row - 1]) {
        std::memcpy(to, to - out_.row_step, width * sizeof(float));
        continue;
      }
      const float* const from = plane + down_.first[row] * x_.row_step;
      for (Index at = 0; at < begin; ++at) write(to + at, read<float>(from + columns[at]));
      std::memcpy(to + begin, from + columns[begin], (end - begin) * sizeof(float));
      for (Index at = end; at < width; ++at) write(to + at, read<float>(from + columns[at]));
    }
  }

  // Each row of x is stretched once, into the line that its parity names.
  void blend(float* to, const float* plane, float* lines) const {
    const int32_t *const first = across_.first.data(), *const second = across_.second.data();
    const float* const shares = across_.share.data();
    const Index width = width_;
    Index held[2] = {-1, -1};
    const auto stretched = [&](Index row) {
      float* const line = lines + row % 2 * line_floats_;
      if (std::exchange(held[row % 2], row) == row) return line;
      const float* const from = plane + row * x_.row_step;
      for (Index at = 0; at < width; ++at) {
        line[at] = read<float>(from + first[at]) * (1 - shares[at]) + read<float>(from + second[at]) * shares[at];
      }
      return line;
    };
    for (size_t row = 0; row < down_.first.size(); ++row, to += out_.row_step) {
      const float *const upper = stretched(down_.first[row]), *const lower = stretched(down_.second[row]);
      const float share = down_.share[row];
      cover(
          width, [=](Index at) { store(to + at, load(upper + at) * (1 - share) + load(lower + at) * share); },
          [=] { store(to, load(upper, width) * (1 - share) + load(lower, width) * share, width); });
    }
  }

  Image out_, x_;
  Table down_, across_;
  Team team_;
  Index channels_, planes_, width_, line_floats_, run_begin_ = 0, run_end_ = 0;
};

// Where channels come last, whole pixels are moved or blended.
class PixelResampling final : public Kernel {
 public:
  PixelResampling(const Request& request, Table down, Table across)
      : out_(request.operands[0]), x_(request.operands[1]), down_(std::move(down)), across_(std::move(across)) {
    batch_ = request.operands[0].sizes[0], channels_ = request.operands[0].sizes[1];
    work = request.operands[0].numel();
    team_ = products::team_for(request, 4 * work);
  }

  bool run(char* const* data, char*) const noexcept override {
    const Index height = down_.first.size(), width = across_.first.size();
    team_.share(batch_ * height, [&](int, Index begin, Index end) {
      for (Index line = begin; line < end; ++line) {
        const Index entry = line / height, row = line % height;
        const float* const image = reinterpret_cast<const float*>(data[1]) + entry * x_.entry_step;
        float* to = reinterpret_cast<float*>(data[0]) + out_.start_of(entry, row, 0);
        for (Index column = 0; column < width; ++column, to += out_.pixel_step) {
          down_.share.empty() ? pick(to, image, row, column) : blend(to, image, row, column);
        }
      }
    });
    return true;
  }

 private:
  void pick(float* to, const float* image, Index row, Index column) const {
    const float* const from = image + x_.start_of(0, down_.first[row], across_.first[column]);
    channels_last::each_vector(channels_, [=](Index at) { store(to + at, load(from + at)); });
  }

  void blend(float* to, const float* image, Index row, Index column) const {
    const float *const upper = image + down_.first[row] * x_.row_step, *const lower =
                                                                           image + down_.second[row] * x_.row_step;
    const Index left = across_.first[column] * x_.pixel_step, right = across_.second[column] * x_.pixel_step;
    const float downward = down_.share[row], rightward = across_.share[column];
    channels_last::each_vector(channels_, [=](Index at) {
      const auto across = [=](const float* line) {
        return load(line + left + at) * (1 - rightward) + load(line + right + at) * rightward;
      };
      store(to + at, across(upper) * (1 - downward) + across(lower) * downward);
    });
  }

  channels_last::Image out_, x_;
  Table down_, across_;
  Team team_;
  Index batch_, channels_;
};

template <Method kMethod>
std::unique_ptr<Kernel> prepare(const Request& request) {
  constexpr int kInts = kMethod == Method::kNearest ? 0 : kMethod == Method::kLinear ? 1 : 2;
  if (request.operand_count != 2 || request.int_count != kInts) return nullptr;
  const Layout &out = request.operands[0], &x = request.operands[1];
  const bool is_planar = Image::describes(out) && Image::describes(x);
  const bool has_pixels =
      channels_last::Image::describes(out) && channels_last::Image::describes(x) && x.sizes[1] >= kWidth;
  if ((!is_planar && !has_pixels) || !std::equal(x.sizes, x.sizes + 2, out.sizes)) return nullptr;
  if (std::max({x.sizes[2], x.sizes[3], out.sizes[2], out.sizes[3]}) >= Index{1} << 30) return nullptr;
  Table down(kMethod, x.sizes[2], out.sizes[2], kInts ? request.ints[0] : 0);
  Table across(kMethod, x.sizes[3], out.sizes[3], kInts ? request.ints[kInts - 1] : 0);
  if (!down.stays_within(x.sizes[2]) || !across.stays_within(x.sizes[3])) return nullptr;
  if (!is_planar) return std::make_unique<PixelResampling>(request, std::move(down), std::move(across));
  return std::make_unique<Resampling>(request, std::move(down), std::move(across));
}

const Registration kKernels[] = {
    {"upsample_nearest", prepare<Method::kNearest>},
    {"upsample_linear", prepare<Method::kLinear>},
    {"pad_reflecting", prepare<Method::kReflecting>},
    {"pad_replicating", prepare<Method::kReplicating>},
};

}  // namespace
}  // namespace fastexec::planar
