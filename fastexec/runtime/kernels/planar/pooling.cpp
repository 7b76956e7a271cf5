// The kernel "planar_max_pool": the largest of each window, without its position, in float32 on images whose rows are
// contiguous. It takes all such sizes but 0, so it needs no other way to run.
//
// Its operands are out and x. Its ints are, for rows and then for columns, the window's size, stride, padding and
// dilation.

#include <limits>

#include "planar/band.h"

namespace fastexec::planar {
namespace {

constexpr Index kBandBytes = 16 << 10;

class MaxPool final : public Kernel {
 public:
  MaxPool(const Request& request, const Axis& down, const Axis& across)
      : out_(request.operands[0]), x_(request.operands[1]), channels_(request.operands[1].sizes[1]) {
    const Sampling rows(down), columns(across);
    const Index positions = kBandBytes / sizeof(float) / (rows.count() * columns.count());
    bands_ = bands_of(down, across, columns, std::max(positions, 4 * kWidth));
    for (Index i = 0; i < down.taps; ++i) {
      for (Index j = 0; j < across.taps; ++j) offsets_.push_back(bands_.offset_of(i, j));
    }
    planes_ = request.operands[1].sizes[0] * channels_;
    work = request.operands[1].numel() + request.operands[0].numel() * Index(offsets_.size());
    team_ = products::team_for(request, 4 * work);
    part_floats_ = bands_.channel_step + round_up(bands_.positions(bands_.largest) + kVectors * kWidth, 16);
    scratch_bytes = team_.parts * part_floats_ * sizeof(float);
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    team_.share(planes_, [&](int part, Index begin, Index end) {
      float *const band = reinterpret_cast<float*>(scratch) + part * part_floats_, *const best =
                                                                                       band + bands_.channel_step;
      for (Index plane = begin; plane < end; ++plane) {
        const Index entry = plane / channels_, channel = plane % channels_;
        for (Index at = 0; at < bands_.count; ++at) {
          const Area area = bands_.area(at);
          bands_.fill(band, x_, data[1], x_.start_of(entry, channel), 1, area, -std::numeric_limits<float>::infinity());
          find_largest(best, band, bands_.positions(area));
          float* to = reinterpret_cast<float*>(data[0]) + out_.start_of(entry, channel) + area.column;
          for (Index row = 0; row < area.rows; ++row) {
            copy_row(to + (area.row + row) * out_.row_step, best + row * bands_.pitch, area.columns);
          }
        }
      }
    });
    return true;
  }

 private:
  static constexpr Index kVectors = 4;

  // As in ATen, NaN wins, and so does the first of equal numbers. What it reads past the band is in `best`.
  void find_largest(float* best, const float* band, Index positions) const {
    for (Index at = 0; at < positions; at += kVectors * kWidth) {
      Floats largest[kVectors];
      FASTEXEC_UNROLL for (Floats& each : largest) each = splat(-std::numeric_limits<float>::infinity());
      for (const Index offset : offsets_) {
        FASTEXEC_UNROLL for (Index v = 0; v < kVectors; ++v) {
          const Floats value = load(band + offset + at + v * kWidth);
          const Floats larger = value > largest[v] ? value : largest[v];
          largest[v] = (Floats)((Vec<int32_t>)larger | (value != value));  // all ones is a NaN
        }
      }
      FASTEXEC_UNROLL for (Index v = 0; v < kVectors; ++v) store(best + at + v * kWidth, largest[v]);
    }
  }

  static void copy_row(float* to, const float* from, Index count) {
    cover(count, [=](Index at) { store(to + at, load(from + at)); }, [=] { store(to, load(from), count); });
  }

  Image out_, x_;
  Bands bands_;
  std::vector<Index> offsets_;
  Team team_;
  Index channels_, planes_, part_floats_;
};

std::unique_ptr<Kernel> prepare_max_pool(const Request& request) {
  if (request.operand_count != 2 || request.int_count != 8) return nullptr;
  const Layout &out = request.operands[0], &x = request.operands[1];
  if (!Image::describes(out) || !Image::describes(x) || !std::equal(x.sizes, x.sizes + 2, out.sizes)) return nullptr;
  Axis axes[2];
  for (int at = 0; at < 2; ++at) {
    const Index* ints = request.ints + 4 * at;
    if (ints[0] < 1 || ints[1] < 1 || ints[2] < 0 || ints[3] < 1) return nullptr;
    axes[at] = {x.sizes[2 + at], out.sizes[2 + at], ints[0], ints[1], ints[2], ints[3]};
  }
  return std::make_unique<MaxPool>(request, axes[0], axes[1]);
}

const Registration max_pool("planar_max_pool", prepare_max_pool);

}  // namespace
}  // namespace fastexec::planar
