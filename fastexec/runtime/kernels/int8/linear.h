// What the two methods of "int8_linear" share. linear.cpp says what its operands are.

#pragma once

#include <optional>

#include "product/product.h"

namespace fastexec::int8 {

using products::Matrix;

struct Quantizing {
  float steps, smallest_step, lowest, highest;
};

// A vector among the operands, of any floating dtype and stride.
struct Factors {
  int operand = 0;  // 0 if it is left out
  Matrix layout;
  products::Pack<float> pack = nullptr;

  void fetch(float* to, char* const* data, Index first, Index count, float if_left_out) const {
    if (!operand) return void(std::fill_n(to, round_up(count, kLanes<float>), if_left_out));
    pack(to, 0, data[operand] + layout.bytes_to(0, first), layout, 1, count);
  }
};

struct Operands {
  Index rows, columns, depth, weight_stride;
  Matrix out, x;
  Factors row_scales, column_scales, bias;
  std::optional<Quantizing> quantizing;
};

// NaN if there is one, since its bits are larger than those of any number.
inline float largest_magnitude(const float* row, Index count) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Vec<int32_t> largest{};
  for (Index at = 0; at < count; at += kLanes<float>) {
    largest = larger(largest, (Vec<int32_t>)load(row + at) & 0x7fffffff);
  }
  const int32_t bits = fold(largest, larger);
  return read<float>(&bits);
}

// Each value is rounded as the dtype of x would round it, so the integers are those that torch computes.
inline float step_of(float largest, const Quantizing& quantizing, DType dtype) {
  return for_floating(dtype, [&]<typename S>(S) -> float {
    const float step = largest / quantizing.steps;
    S stored;
    write_narrow(&stored, step < quantizing.smallest_step ? quantizing.smallest_step : step);
    return read_wide(&stored);
  });
}

// Rounds to the nearest, ties to even. NaN becomes 0.
FASTEXEC_INLINE Vec<int32_t> quantized(Vec<float> scaled, Vec<float> lowest, Vec<float> highest) {
  constexpr float kNoFraction = 0x1.8p23f;  // from here on, floats are whole numbers
  scaled = scaled == scaled ? scaled : Vec<float>{};
  scaled = scaled > lowest ? scaled : lowest;
  scaled = scaled < highest ? scaled : highest;
  return (Vec<int32_t>)(scaled + kNoFraction) - (Vec<int32_t>)splat(kNoFraction);
}

// Copies a row of x to `values`, with zeros up to `padded`. `pack` is null if x is int8.
inline void fetch_row(float* values, Index padded, const char* from, const Operands& operands,
                      products::Pack<float> pack) {
  std::fill(values + operands.depth, values + padded, 0.f);
  if (pack) return pack(values, 0, from, operands.x, 1, operands.depth);
  std::copy_n(reinterpret_cast<const int8_t*>(from), operands.depth, values);
}

// Turns the vectors of a fetched row into integers.
struct RowQuantizer {
  Vec<float> inverse = splat(1.f), lowest = splat(-128.f), highest = splat(127.f);

  // Sets `scale` to the row's step, unless x is int8 already.
  RowQuantizer(const float* values, Index padded, const Operands& operands, float& scale) {
    if (!operands.quantizing) return;
    scale = step_of(largest_magnitude(values, padded), *operands.quantizing, operands.x.dtype);
    inverse = splat(1 / scale), lowest = splat(operands.quantizing->lowest),
    highest = splat(operands.quantizing->highest);
  }

  FASTEXEC_INLINE Vec<int32_t> operator()(const float* values) const {
    return quantized(load(values) * inverse, lowest, highest);
  }
};

// A block of sums, and what they are scaled by.
template <typename Sum>
struct Results {
  const Sum *sums, *excess;  // what each row's sums are too large by, or null
  const float *row_scales, *column_scales, *bias;
  Index stride, height, width;

  void write_to(char* target, const Matrix& out) const {
    if (out.dtype == DType::kFloat32) return write_as<float>(target, out.row_stride, *this);
    if (out.dtype == DType::kBFloat16) return write_as<BFloat16>(target, out.row_stride, *this);
    write_as<Float16>(target, out.row_stride, *this);
  }

 private:
  template <typename S>
  static void write_as(char* target, Index row_stride, const Results block) {
    for (Index r = 0; r < block.height; ++r) {
      S* const to = reinterpret_cast<S*>(target) + r * row_stride;
      const Sum* const sums = block.sums + r * block.stride;
      const Sum excess = block.excess ? block.excess[r] : 0;
      const float row_scale = block.row_scales[r];
      const auto result = [&](Index at) __attribute__((always_inline)) {
        using Signed = std::conditional_t<std::is_same_v<Sum, float>, float, int32_t>;
        const Vec<float> sum = __builtin_convertvector((Vec<Signed>)(load(sums + at) - excess), Vec<float>);
        return sum * row_scale * load(block.column_scales + at) + load(block.bias + at);
      };
      Index at = 0;
      for (; at + kLanes<float> <= block.width; at += kLanes<float>) store_narrow(to + at, result(at));
      if (at < block.width) store_narrow(to + at, result(at), block.width - at);
    }
  }
};

// Returns null if the processor has no instruction for it, or if there are too few rows to repay packing the weight.
std::unique_ptr<Kernel> packed_method(const Request& request, const Operands& operands);

}  // namespace fastexec::int8
