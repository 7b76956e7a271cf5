#include "channels_last/tiles.h"

#include <array>
#include <utility>

namespace fastexec::channels_last {
namespace {

constexpr Index kTurn = 4;  // steps of the depth in one turn of the loop

__attribute__((noinline)) void write_narrow_tile(const Ending& ending, const Index* places, Index rows,
                                                 const Floats* sums) {
  for (Index row = 0; row < rows; ++row) {
    for (Index filter = 0; filter < ending.filters; filter += kWidth) ending.write_rest(places[row], filter, *sums++);
  }
}

// Computes `tiles` tiles, from the row `first` on.
template <Index Rows, Index Vectors, bool IsPacked>
void sweep_tiles(const Sweep& sweep, Index first, Index tiles, const char*& next_ahead, Index ahead_step) {
  const Index a_step = IsPacked ? 1 : sweep.a_step, b_step = IsPacked ? Vectors * kWidth : sweep.b_step;
  const char* ahead = next_ahead;
  for (; tiles > 0; --tiles, first += Rows) {
    Floats sums[Rows][Vectors] = {};
    for (const Run& run : sweep.runs) {
      const float* a[Rows];
      FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
        a[r] = sweep.a + sweep.a_rows[first + r] + run.a + run.length * a_step;
        forget_origin(a[r]);
      }
      const float* b = sweep.b + (IsPacked ? run.b * b_step : run.b);
      const auto step = [&](Index k) __attribute__((always_inline)) {
        Floats held[Vectors];
        FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) held[v] = load(b + v * kWidth);
        FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
          const Floats factor = splat(read<float>(a[r] + k));
          FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) sums[r][v] = plus_product(sums[r][v], factor, held[v]);
        }
        b += b_step;
      };
      Index k = -run.length * a_step;  // it counts up to 0, which saves a comparison
      if constexpr (IsPacked) {
        for (; k % kTurn; ++k) step(k);
        for (; k; k += kTurn) {
          FASTEXEC_UNROLL for (Index turn = 0; turn < kTurn; ++turn) {
            if (turn < Vectors) products::prefetch(ahead += ahead_step);
            step(k + turn);
          }
        }
      } else {
        for (Index left = run.length; left > 0; --left, k += a_step) step(k);
      }
    }
    const Index* const places = sweep.sum_rows + first;
    if (!IsPacked || !sweep.ending) {
      float* const base = sweep.sums;
      const bool adds = sweep.adds;
      FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
        float* const to = base + places[r];
        FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) {
          store(to + v * kWidth, adds ? sums[r][v] + load(to + v * kWidth) : sums[r][v]);
        }
      }
    } else if (const Ending ending = *sweep.ending; ending.filters == Vectors * kWidth) {
      FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) {
        FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) sums[r][v] = ending.scaled(v * kWidth, sums[r][v]);
      }
      if (ending.residual) {
        FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
          FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) sums[r][v] +=
              load(ending.residual + places[r] + v * kWidth);
        }
      }
      FASTEXEC_UNROLL for (Index r = 0; r < Rows; ++r) {
        float* const to = ending.out + places[r];
        FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) store(to + v * kWidth, ending.clamped(sums[r][v]));
      }
    } else {
      Floats copy[Rows * Vectors];
      FASTEXEC_UNROLL for (Index at = 0; at < Rows * Vectors; ++at) copy[at] = sums[at / Vectors][at % Vectors];
      write_narrow_tile(*sweep.ending, places, Rows, copy);
    }
  }
  next_ahead = ahead;
}

template <bool IsPacked, size_t... Shape>
constexpr auto tiles_by_shape(std::index_sequence<Shape...>) {
  return std::array{sweep_tiles<Shape % kTileRows + 1, Shape / kTileRows + 1, IsPacked>...};
}

}  // namespace

void sweep(const Sweep& sweep) {
  static constexpr auto kPacked = tiles_by_shape<true>(std::make_index_sequence<kTileRows * kPanelVectors>{});
  static constexpr auto kStrided = tiles_by_shape<false>(std::make_index_sequence<kTileRows * kPanelVectors>{});
  const auto* const by_rows = (sweep.is_packed ? kPacked : kStrided).data() + (sweep.vectors - 1) * kTileRows;
  // The tiles have nearly equal heights, since a low tile is a slow one.
  const uint32_t rows = sweep.rows, tiles = ceil_div(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  const char* ahead = static_cast<const char*>(sweep.ahead ? sweep.ahead : sweep.b);
  const Index ahead_step = sweep.ahead ? std::min<Index>(uint32_t{kTurn * kVectorBytes} / tiles + 1, 64) : 0;
  if (taller) by_rows[height](sweep, 0, taller, ahead, ahead_step);
  by_rows[height - 1](sweep, taller * (height + 1), tiles - taller, ahead, ahead_step);
}

}  // namespace fastexec::channels_last
