// What follows a convolution in the same pass: out = clamp(BatchNorm(sums + bias) + residual).

#pragma once

#include <cmath>

#include "product/product.h"

namespace fastexec::products {

// The operands from the fourth on: vectors over the output's channels, and the residual, which is laid out as out is.
struct Epilogue {
  enum Optional { kBias, kMean, kVariance, kGain, kOffset, kResidual, kOptionals };

  int operands[kOptionals];  // 0 for one that is left out
  Index strides[kOptionals];
  Index out_channels;
  float eps, lowest, highest;

  // The request's ninth int has a bit for each operand that is left out. Its floats are eps and the two bounds.
  bool read_from(const Request& request) {
    const Layout& out = request.operands[0];
    out_channels = out.sizes[1];
    eps = request.floats[0], lowest = request.floats[1], highest = request.floats[2];
    int next = 3;
    for (int which = 0; which < kOptionals; ++which) {
      operands[which] = 0;
      if (request.ints[8] >> which & 1) continue;
      if (next == request.operand_count) return false;
      const Layout& given = request.operands[next];
      const bool is_vector = given.rank == 1 && given.sizes[0] == out_channels;
      if (!(which == kResidual ? has_same_layout(out, given) : is_vector) || given.dtype != DType::kFloat32)
        return false;
      operands[which] = next++;
      strides[which] = given.strides[0];
    }
    return next == request.operand_count;
  }

  // Bias and BatchNorm come to one scale and one shift for each channel, which are found anew in each call. The scales
  // come first, and the shifts from this index on. A vector may be loaded from any of them.
  Index shifts() const { return round_up(out_channels, 16) + 16; }
  Index factor_bytes() const { return 2 * shifts() * sizeof(float); }

  void find_factors(float* factors, char* const* data) const {
    const auto at = [&](Optional which, Index channel, float if_left_out) {
      return operands[which] ? read<float>(data[operands[which]] + channel * strides[which] * sizeof(float))
                             : if_left_out;
    };
    float* const shift = factors + shifts();
    for (Index channel = 0; channel < out_channels; ++channel) {
      const float scale = operands[kVariance] ? at(kGain, channel, 1) / std::sqrt(at(kVariance, channel, 1) + eps) : 1;
      factors[channel] = scale;
      shift[channel] = (at(kBias, channel, 0) - at(kMean, channel, 0)) * scale + at(kOffset, channel, 0);
    }
    store(factors + out_channels, Vec<float>{});
    store(shift + out_channels, Vec<float>{});
  }

 private:
  static bool has_same_layout(const Layout& a, const Layout& b) {
    for (int dim = 0; dim < a.rank; ++dim) {
      if (a.sizes[dim] != b.sizes[dim] || (a.sizes[dim] > 1 && a.strides[dim] != b.strides[dim])) return false;
    }
    return a.rank == b.rank;
  }
};

}  // namespace fastexec::products
