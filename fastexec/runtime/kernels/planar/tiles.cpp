// The inner loops of "planar_convolution".

#include "planar/convolution.h"

namespace fastexec::planar {
namespace {

// For each step of the depth. Three tiles then cover the weights of the next six filters.
constexpr Index kPrefetchStep = 8;

// Sweeps on from `position` while whole tiles fit, and then with narrower ones.
template <Index Filters, Index Vectors, bool Ends>
FASTEXEC_INLINE void sweep_from(const Sweep& sweep, Index position, const char* ahead) {
  constexpr Index kTurn = 2;  // steps of the depth
  const Index *const end = sweep.offsets + sweep.depth, depth_stride = sweep.depth_stride;
  const float* weights[Filters];
  FASTEXEC_UNROLL for (Index f = 0; f < Filters; ++f) weights[f] = sweep.weights + f * sweep.filter_stride;
  for (; position + (Vectors - 1) * kWidth < sweep.positions; position += Vectors * kWidth) {
    if constexpr (Ends) {  // the last tile goes back, so that it writes only what there is
      if (sweep.positions < Vectors * kWidth) break;
      position = std::min(position, sweep.positions - Vectors * kWidth);
    }
    const float* const inputs = sweep.inputs + position;
    float* const to = sweep.sums + position;
    const Index stride = sweep.sums_stride, place = sweep.place + position;
    Floats sums[Filters][Vectors];
    FASTEXEC_UNROLL for (Index f = 0; f < Filters; ++f) {
      FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) {
        sums[f][v] = !Ends && sweep.adds ? load(to + f * stride + v * kWidth) : Floats{};
      }
    }
    Index k = 0;
    const Index* offset = sweep.offsets;
    const auto step = [&]() __attribute__((always_inline)) {
      const float* const from = inputs + *offset++;
      Floats x[Vectors];
      FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) x[v] = load(from + v * kWidth);
      FASTEXEC_UNROLL for (Index f = 0; f < Filters; ++f) {
        const Floats weight = splat(read<float>(weights[f] + k));
        FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) sums[f][v] = multiply_add(weight, x[v], sums[f][v]);
      }
      k += depth_stride;
    };
    if (sweep.depth % kTurn) step();
    while (offset != end) {
      if constexpr (Filters > 1) products::prefetch(ahead += kTurn * kPrefetchStep);
      FASTEXEC_UNROLL for (Index turn = 0; turn < kTurn; ++turn) step();
    }
    FASTEXEC_UNROLL for (Index f = 0; f < Filters; ++f) {
      const Ending ending = Ends ? sweep.endings[f] : Ending{};
      FASTEXEC_UNROLL for (Index v = 0; v < Vectors; ++v) {
        Ends ? ending.write_vector(place + v * kWidth, sums[f][v]) : store(to + f * stride + v * kWidth, sums[f][v]);
      }
    }
  }
  if constexpr (Vectors > 1) sweep_from<Filters, Vectors / 2, Ends>(sweep, position, ahead);
}

template <Index Filters>
void sweep_filters(const Sweep& sweep) {
  constexpr Index kVectors = Filters == 1 ? 8 : Filters == 2 || kRegisters == 32 ? 4 : 2;
  if (sweep.endings) return sweep_from<Filters, kVectors, true>(sweep, 0, sweep.ahead);
  sweep_from<Filters, kVectors, false>(sweep, 0, sweep.ahead);
}

}  // namespace

void sweep(const Sweep& sweep, Index filters) {
  static constexpr void (*kByFilters[kTileFilters])(const Sweep&) = {
      sweep_filters<1>, sweep_filters<2>, sweep_filters<3>, sweep_filters<4>, sweep_filters<5>, sweep_filters<6>};
  kByFilters[filters - 1](sweep);
}

}  // namespace fastexec::planar
