// Pooling of images whose channels are contiguous. The lanes run along the channels, so nothing is transposed.

#include <limits>

#include "channels_last/geometry.h"
#include "pooling/windows.h"

namespace fastexec::pooling {
namespace {

using channels_last::each_vector;
using channels_last::Floats;
using channels_last::Image;
using channels_last::kWidth;
using Lanes = Vec<int32_t>;

constexpr float kLowest = -std::numeric_limits<float>::infinity();

struct Sizes {
  Index batch, channels, height, width;  // of the image that is not pooled
  Image image, pooled, positions;
};

// Calls see(the pixel's offset in an entry, its number) for each pixel of a window.
FASTEXEC_INLINE void each_pixel(const Sizes& sizes, Reach rows, Reach columns, auto see) {
  for (Index row = rows.begin; row < rows.end; row += rows.step) {
    for (Index column = columns.begin; column < columns.end; column += columns.step) {
      see(sizes.image.start_of(0, row, column), row * sizes.width + column);
    }
  }
}

// As in ATen, the first of equal numbers wins, and so does the last NaN.
template <bool HasPositions>
void find_largest(const Sizes sizes, const Reach rows, const Reach columns, const float* image, float* out,
                  int64_t* positions) {
  each_vector(sizes.channels, [&](Index channel) {
    Floats best = splat(kLowest);
    Lanes position = splat<int32_t>(rows.begin * sizes.width + columns.begin);
    each_pixel(sizes, rows, columns, [&](Index offset, int32_t number) {
      const Floats value = load(image + offset + channel);
      const Lanes wins = (value > best) | (value != value);
      best = wins ? value : best;
      if constexpr (HasPositions) position = wins ? splat(number) : position;
    });
    store(out + channel, best);
    if constexpr (HasPositions)
      write(positions + channel, __builtin_convertvector(position, Vec<int64_t, 2 * kVectorBytes>));
  });
}

void find_mean(const Sizes sizes, const Reach rows, const Reach columns, const float* image, float* out,
               float divisor) {
  each_vector(sizes.channels, [&](Index channel) {
    Floats sum{};
    each_pixel(sizes, rows, columns, [&](Index offset, Index) { sum += load(image + offset + channel); });
    store(out + channel, sum / divisor);
  });
}

void spread_mean(const Sizes sizes, const Reach rows, const Reach columns, float* image, const float* pooled,
                 float divisor) {
  for (Index channel = 0; channel < sizes.channels; channel += kWidth) {
    const Index count = std::min(kWidth, sizes.channels - channel);
    const Floats share = load(pooled + channel, count) / divisor;
    each_pixel(sizes, rows, columns, [&](Index offset, Index) {
      float* const to = image + offset + channel;
      count == kWidth ? store(to, load(to) + share) : store(to, load(to, count) + share, count);
    });
  }
}

class Pooling final : public Kernel, Sizes {
 public:
  Pooling(const Request& request, Pool pool, const Sizes& sizes, Windows windows)
      : Sizes(sizes), pool_(pool), count_(request.operand_count), windows_(std::move(windows)) {
    work = request.operands[0].numel() + request.operands[count_ - 1].numel();
    team_ = products::team_for(request, 4 * work);
  }

  bool run(char* const* data, char*) const noexcept override {
    float* const out = reinterpret_cast<float*>(data[0]);
    const float* const in = reinterpret_cast<const float*>(data[count_ - 1]);
    const Index lines = windows_.rows.size();
    if (pool_ == Pool::kMeanBackward) {  // windows may overlap, so threads take whole entries
      team_.share(batch, [&](int, Index begin, Index end) {
        for (Index entry = begin; entry < end; ++entry) spread_entry(out + entry * image.entry_step, in, entry);
      });
      return true;
    }
    team_.share(batch * lines, [&](int, Index begin, Index end) {
      for (Index line = begin; line < end; ++line) {
        const Index entry = line / lines, row = line % lines;
        const float* const from = in + entry * image.entry_step;
        const Reach rows = windows_.rows[row];
        for (Index column = 0; const Reach columns : windows_.columns) {
          float* const to = out + pooled.start_of(entry, row, column);
          if (pool_ == Pool::kMean) {
            find_mean(*this, rows, columns, from, to, windows_.divisor_of(rows, columns));
          } else if (count_ == 2) {
            find_largest<false>(*this, rows, columns, from, to, nullptr);
          } else {
            int64_t* const places = reinterpret_cast<int64_t*>(data[1]) + positions.start_of(entry, row, column);
            find_largest<true>(*this, rows, columns, from, to, places);
          }
          ++column;
        }
      }
    });
    return true;
  }

 private:
  void spread_entry(float* to, const float* gradients, Index entry) const {
    for (Index row = 0; row < height; ++row) {
      for (Index column = 0; column < width; ++column) {
        each_vector(channels, [&](Index channel) { store(to + image.start_of(0, row, column) + channel, Floats{}); });
      }
    }
    for (Index row = 0; const Reach rows : windows_.rows) {
      for (Index column = 0; const Reach columns : windows_.columns) {
        const float* const from = gradients + pooled.start_of(entry, row, column++);
        spread_mean(*this, rows, columns, to, from, windows_.divisor_of(rows, columns));
      }
      ++row;
    }
  }

  Pool pool_;
  int count_;  // of operands
  Windows windows_;
  Team team_;
};

}  // namespace

std::unique_ptr<Kernel> in_channels_last(const Request& request, Pool pool) {
  const Layout &out = request.operands[0], &in = request.operands[request.operand_count - 1];
  const Layout &image = pool == Pool::kMeanBackward ? out : in, &pooled = pool == Pool::kMeanBackward ? in : out;
  if (!Image::describes(out) || !Image::describes(in) || !std::equal(in.sizes, in.sizes + 2, out.sizes)) return nullptr;
  if (in.sizes[1] < kWidth || image.sizes[2] * image.sizes[3] >= Index{1} << 31) return nullptr;
  Sizes sizes{image.sizes[0], image.sizes[1], image.sizes[2], image.sizes[3], Image(image), Image(pooled), {}};
  if (request.operand_count == 3) {
    const Layout& positions = request.operands[1];
    if (positions.dtype != DType::kInt64 || positions.rank != 4 || positions.strides[1] != 1) return nullptr;
    if (!std::equal(out.sizes, out.sizes + 4, positions.sizes)) return nullptr;
    sizes.positions = Image(positions);
  }
  std::optional<Windows> windows = Windows::of(request, image, pooled);
  return windows ? std::make_unique<Pooling>(request, pool, sizes, std::move(*windows)) : nullptr;
}

}  // namespace fastexec::pooling
