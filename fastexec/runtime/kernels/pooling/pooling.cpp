// Pooling over the last two dimensions. Planes are transposed, so that each lane of a vector has one of its own.
//
// The ints are, for rows and then for columns, the window's size, stride, padding and dilation; then whether padding
// counts towards a mean, and a divisor or 0. A size of 0 asks for adaptive windows.
//
// The operands are the result, for "max_pool" the positions, and the input. Where channels_last.cpp serves a call, the
// positions may be left out.

#include <limits>
#include <utility>
#include <vector>

#include "common/nest.h"
#include "common/staging.h"
#include "pooling/windows.h"

namespace fastexec::pooling {
namespace {

template <typename T>
struct Pooling : Kernel {
  using V = Vec<T>;
  static constexpr Index kWidth = kLanes<T>;

  struct Operand {
    Index rows, row_stride, columns, column_stride, place;
    Staging<T> staging;
  };

  Pool pool;
  int count;  // the results, any positions, and the input
  Operand operands[3];
  Nest<3> planes;
  std::optional<Windows> windows;
  Index part_bytes = 0;
  Team team;

  bool prepare(const Request& request) {
    count = request.operand_count;
    const Layout& in = request.operands[count - 1];
    const int rank = in.rank;
    for (int k = 0; k < count; ++k) {
      const Layout& each = request.operands[k];
      if (rank < 3 || each.rank != rank || !std::equal(in.sizes, in.sizes + rank - 2, each.sizes)) return false;
      const bool is_positions = count == 3 && k == 1;
      operands[k] = {each.sizes[rank - 2], byte_stride(each, rank - 2),
                     each.sizes[rank - 1], byte_stride(each, rank - 1),
                     part_bytes,           is_positions ? Staging<T>::positions(each.dtype) : Staging<T>(each.dtype)};
      if (!operands[k].staging || (is_positions && !same_sizes(each, request.operands[0]))) return false;
      part_bytes += round_up(operands[k].rows * operands[k].columns * kVectorBytes, 64);
      work += 4 * each.numel();
    }
    for (int dim = rank - 3; dim >= 0; --dim) {
      Nest<3>::Offsets strides{};
      for (int k = 0; k < count; ++k) strides[k] = byte_stride(request.operands[k], dim);
      planes.add(in.sizes[dim], strides);
    }
    planes.join();
    const bool is_backward = pool == Pool::kMeanBackward, is_large = work >= 4 * kWorkForThreads;
    // ATen needs no transposition for channels that come last, and its lanes are not idle when planes are few.
    const bool suits_aten = is_large && (in.strides[rank - 3] == 1 || planes.axes[0].size < kWidth);
    if (request.has_rival && (part_bytes > 1 << 21 || suits_aten)) return false;
    team = Team(request, is_large);
    scratch_bytes = team.parts * part_bytes;
    windows = Windows::of(request, request.operands[is_backward ? 0 : count - 1], request.operands[is_backward]);
    return windows.has_value();
  }

  // Calls visit(the result's place, its divisor, walk), where walk(see) calls see(place) for its window.
  FASTEXEC_INLINE void each_window(Index width, auto visit) const {
    Index at = 0;
    for (const Reach rows : windows->rows) {
      for (const Reach columns : windows->columns) {
        visit(at++, T(windows->divisor_of(rows, columns)), [=](auto see) {
          for (Index row = rows.begin; row < rows.end; row += rows.step) {
            for (Index column = columns.begin; column < columns.end; column += columns.step) see(row * width + column);
          }
        });
      }
    }
  }

  void compute(V* out, V* positions, const V* in) const {
    if (pool == Pool::kMax) {
      each_window(operands[2].columns, [=](Index at, T, auto walk) {
        V best = splat(-std::numeric_limits<T>::infinity()), position{};
        auto is_first = best == best;
        walk([&](Index place) {
          const auto wins = (in[place] > best) | (in[place] != in[place]) | std::exchange(is_first, best < best);
          best = wins ? in[place] : best, position = wins ? splat(T(place)) : position;
        });
        out[at] = best, positions[at] = position;
      });
    } else if (pool == Pool::kMean) {
      each_window(operands[1].columns, [=](Index at, T divisor, auto walk) {
        V sum{};
        walk([&](Index place) { sum += in[place]; });
        out[at] = sum / divisor;
      });
    } else {
      std::fill_n(out, operands[0].rows * operands[0].columns, V{});
      each_window(operands[0].columns, [=](Index at, T divisor, auto walk) {
        walk([&, share = in[at] / divisor](Index place) { out[place] += share; });
      });
    }
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    team.share(planes.count, [&](int part, Index begin, Index end) {
      const auto staged = [&](int k) { return reinterpret_cast<V*>(scratch + part * part_bytes + operands[k].place); };
      planes.runs(begin, end, [&](const auto& offsets, Index length) {
        for (Index at = 0; at < length; at += kWidth) {
          for (int k = count - 1; k >= 0; --k) {
            const Operand& each = operands[k];
            const Index step = planes.axes[0].strides[k];
            const Patch patch{each.columns, each.column_stride, std::min(kWidth, length - at), step};
            for (Index row = 0; row < each.rows; ++row) {
              T* inside = reinterpret_cast<T*>(staged(k) + row * each.columns);
              char* outside = data[k] + offsets[k] + at * step + row * each.row_stride;
              k == count - 1 ? each.staging.fetch(inside, outside, patch) : each.staging.put(outside, inside, patch);
            }
            if (k == count - 1) compute(staged(0), staged(1), staged(k));
          }
        }
      });
    });
    return true;
  }
};

template <Pool kPool>
std::unique_ptr<Kernel> prepare(const Request& request) {
  constexpr int kOperands = kPool == Pool::kMax ? 3 : 2;
  if (request.operand_count < 2 || request.operand_count > kOperands || request.int_count != 10) return nullptr;
  if (auto kernel = in_channels_last(request, kPool)) return kernel;
  if (request.operand_count != kOperands) return nullptr;
  const auto make = [&]<typename T>(T) -> std::unique_ptr<Kernel> {
    auto kernel = std::make_unique<Pooling<T>>();
    kernel->pool = kPool;
    return kernel->prepare(request) ? std::move(kernel) : nullptr;
  };
  return request.operands[0].dtype == DType::kFloat64 ? make(double{}) : make(float{});
}

const Registration kKernels[] = {
    {"max_pool", prepare<Pool::kMax>},
    {"mean_pool", prepare<Pool::kMean>},
    {"mean_pool_backward", prepare<Pool::kMeanBackward>},
};

}  // namespace
}  // namespace fastexec::pooling
