// What the forward and the backward pass of scaled dot-product attention share.
//
// Queries are taken in blocks that have all their scores at once, so one softmax suffices. Both passes leave a call to
// ATen once they meet a NaN or an infinity: how far those spread depends on the order of the work.

#pragma once

#include <atomic>
#include <cmath>
#include <optional>

#include "arch/math.h"
#include "product/product.h"

namespace fastexec::products {

// A matrix for each entry of the batch and each head.
struct Heads {
  Index entry_step = 0, head_step = 0;  // in bytes
  Matrix matrix;

  Heads() = default;
  // A tensor of rank 3 has one column.
  explicit Heads(const Layout& layout)
      : entry_step(layout.strides[0] * size_of(layout.dtype)),
        head_step(layout.strides[1] * size_of(layout.dtype)),
        matrix{layout.dtype, layout.strides[2], layout.rank == 4 ? layout.strides[3] : 1} {}

  char* at(char* data, Index entry, Index head, Index row = 0) const {
    return data + entry * entry_step + head * head_step + matrix.bytes_to(row, 0);
  }
};

struct AttentionSizes {
  Index batch, key_heads, group, queries, keys, width;  // `group` heads of queries share each head of keys
  DType dtype;
  bool is_causal, has_mask;
  double scale;

  DType wide_dtype() const { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }
  Index effort() const { return 2 * batch * key_heads * effort_of({group * queries, keys, width + 8}); }

  bool suits_queries(const Layout& each) const { return has(each, group, queries, 4) && is_plain(each); }
  bool suits_keys(const Layout& each) const { return has(each, 1, keys, 4) && is_plain(each); }
  bool suits_logsumexp(const Layout& each) const { return has(each, group, queries, 3) && each.dtype == wide_dtype(); }
  bool suits_mask(const Layout& each) const {
    return has(each, group, queries, 4) && each.sizes[3] == keys && (each.dtype == dtype || each.dtype == wide_dtype());
  }

  // The request's int says whether it is causal, and its float, if it has one, is the scale.
  static std::optional<AttentionSizes> of(const Request& request, int query_at, int unmasked_count) {
    const bool has_mask = request.operand_count == unmasked_count + 1;
    if (request.int_count != 1 || (request.operand_count != unmasked_count && !has_mask)) return {};
    const Layout &q = request.operands[query_at], &k = request.operands[query_at + 1];
    if (q.rank != 4 || k.rank != 4 || q.numel() == 0 || k.numel() == 0) return {};
    const double scale = request.float_count ? request.floats[0] : 1 / std::sqrt(static_cast<double>(q.sizes[3]));
    const AttentionSizes sizes{q.sizes[0], k.sizes[1], q.sizes[1] / k.sizes[1], q.sizes[2], k.sizes[2],
                               q.sizes[3], q.dtype,    request.ints[0] != 0,    has_mask,   scale};
    const bool suit = sizes.suits_queries(q) && sizes.suits_keys(k) && sizes.suits_keys(request.operands[query_at + 2]);
    if (!suit || (has_mask && !sizes.suits_mask(request.operands[unmasked_count]))) return {};
    return sizes;
  }

  // With many keys the scores of a block overflow the cache, and ATen's running softmax is faster.
  bool beats_aten() const {
    if (effort() <= 1 << 17) return true;
    const Rival rival = rival_for(dtype);
    if (rival == Rival::kFaster) return false;
    return queries <= 32 || keys <= (rival == Rival::kLevel ? 512 : size_of(dtype) == 2 ? 32768 : 2048);
  }

  bool row_is_finite(const char* row) const {
    return for_floating(dtype, [&]<typename S>(S) {
      const S* elements = reinterpret_cast<const S*>(row);
      return std::all_of(elements, elements + width, [](const S& each) { return std::isfinite(read_wide(&each)); });
    });
  }

 private:
  bool has(const Layout& each, Index heads, Index rows, int rank) const {
    return each.rank == rank && each.sizes[0] == batch && each.sizes[1] == key_heads * heads && each.sizes[2] == rows;
  }
  bool is_plain(const Layout& each) const {
    return each.dtype == dtype && each.sizes[3] == width && (each.strides[3] == 1 || width == 1);
  }
};

// How many queries to take at a time when the lanes run along them.
template <typename T>
Index query_block(Index queries) {
  constexpr Index most = kVectorBytes == 64 ? 4 * kLanes<T> : 48;
  return round_up(queries <= most ? queries : ceil_div(queries, ceil_div(queries, most)), kLanes<T>);
}

template <typename T>
FASTEXEC_INLINE Vec<T> lane_numbers() {
  Vec<T> numbers{};
  FASTEXEC_UNROLL for (Index lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// exp(x) for an x that is at most about 0. What would be subnormal is 0.
template <typename V>
FASTEXEC_INLINE V weight_of(V x) {
  using F = Format<V>;
  V rounded;
  const V fraction = exp_fraction(at_least(x, all<V>(F::kSingle ? -88 : -709)), F::kBias, rounded);
  const V power = (V)((typename F::Bits)rounded << F::kFraction);
  return multiply_add(fraction, power, power);
}

// The additive mask of a block of queries, for scores that have a row for each key.
template <typename T>
struct MaskByKeys {
  const T* data = nullptr;
  Index stride = 0;  // 0 if all queries have the same

  MaskByKeys() = default;
  MaskByKeys(Pack<T> pack, T* space, Index block, const char* from, const Matrix& mask, Index queries, Index keys)
      : data(space), stride(mask.row_stride ? block : 0) {
    stride ? pack(space, block, from, mask.transposed(), keys, queries) : pack(space, 0, from, mask, 1, keys);
  }

  FASTEXEC_INLINE Vec<T> added_to(Vec<T> scores, Index key, Index query) const {
    return !data ? scores : scores + (stride ? load(data + key * stride + query) : splat(data[key]));
  }
};

}  // namespace fastexec::products
