// What the methods of "channels_last_convolution" share.

#pragma once

#include "channels_last/filters.h"
#include "channels_last/geometry.h"
#include "convolution/epilogue.h"

namespace fastexec::channels_last {

// Where a weight is, by its group, its filter in the group, its channel and its tap.
struct WeightLayout {
  Index origin, group_stride, filter_stride, channel_stride, row_stride, column_stride;

  Index offset_of(Index channel, Index i, Index j) const {
    return origin + channel * channel_stride + i * row_stride + j * column_stride;
  }
};

// A request that has been checked. convolution.cpp says what its operands are.
struct Problem : Geometry, products::Epilogue {
  WeightLayout weight;
  bool is_transposed, allows_large_squares;

  Index effort() const {
    const Index positions = is_transposed ? batch * down.inputs * across.inputs : pixels();
    return positions * groups * round_up(filters, kWidth) * channels * taps();
  }

  // For `count` filters, from the output's channel `first` on.
  Ending ending(char* const* data, const float* factors, Index first, Index count) const {
    const int other = operands[kResidual];
    const float* const residual = other ? reinterpret_cast<const float*>(data[other]) + first : nullptr;
    return {factors + first,
            factors + shifts() + first,
            reinterpret_cast<float*>(data[0]) + first,
            residual,
            lowest,
            highest,
            count};
  }
};

// A way to compute a convolution from a packed form of its weight. Where the runtime does not keep that form, each call
// makes it anew: all at once if it is small and used several times, and else panel by panel, just before each is used.
class Method : public Kernel, protected Problem {
 public:
  Packing packing() const override {
    return {2,
            packed_bytes_,
            {form_, groups, channels, filters, down.taps, across.taps, weight.origin, weight.group_stride,
             weight.filter_stride, weight.channel_stride, weight.row_stride, weight.column_stride}};
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    if (!packs_first_) return run_packed(data, scratch, nullptr);
    char* const packed = scratch + factor_bytes() + team_.parts * part_bytes_;
    pack(packed, data[2]);
    return run_packed(data, scratch, packed);
  }

 protected:
  // `form` tells the packed forms of the methods apart.
  Method(const Problem& problem, Index form) : Problem(problem), form_(form) {}

  // The last step of a constructor. The scratch memory has the factors, each thread's part, and the packed weight.
  void set_memory(Index part_bytes, Index packed_floats, bool packs_first) {
    part_bytes_ = round_up(part_bytes, kCacheLine);
    packed_bytes_ = packed_floats * sizeof(float);
    packs_first_ = packs_first;
    scratch_bytes = factor_bytes() + team_.parts * part_bytes_ + (packs_first ? packed_bytes_ : 0);
  }

  static bool is_worth_packing_first(Index packed_floats, Index uses) {
    return uses > 1 && packed_floats * sizeof(float) <= 4 << 20;
  }

  char* space_of(int part, char* scratch) const { return scratch + factor_bytes() + part * part_bytes_; }

  // Calls visit(part, piece, range of panels). Threads take whole pieces of the output if that is fair, and else each
  // takes some of the panels in every piece.
  void share(Index pieces, Index panels, auto visit) const {
    const Index cuts =
        pieces % team_.parts == 0 || pieces >= 6 * team_.parts ? 1 : std::min<Index>(team_.parts, panels);
    team_.share(cuts * pieces, [&](int part, Index begin, Index end) {
      for (Index task = begin; task < end; ++task) {
        const Index cut = task / pieces;
        visit(part, task % pieces, Range{panels * cut / cuts, panels * (cut + 1) / cuts});
      }
    });
  }

  Team team_;

 private:
  Index form_, part_bytes_, packed_bytes_;
  bool packs_first_;
};

std::unique_ptr<Kernel> direct_method(const Request& request, const Problem& problem);

// These return null where the method does not apply, or would not gain.
std::unique_ptr<Kernel> depthwise_method(const Request& request, const Problem& problem);
std::unique_ptr<Kernel> winograd_method(const Request& request, const Problem& problem);

}  // namespace fastexec::channels_last
