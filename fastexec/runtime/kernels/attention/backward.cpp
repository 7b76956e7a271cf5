// The kernel "attention_backward". It writes the gradients of query, key and value, and reads the gradient of out,
// query, key, value, out, logsumexp and perhaps a mask, expanded to rank 4.

#include "attention/attention.h"

namespace fastexec::products {
namespace {

enum Operand { kQueryGrad, kKeyGrad, kValueGrad, kOutGrad, kQuery, kKey, kValue, kOut, kLogSumExp, kMask, kOperands };

// The weights of a block, and then the gradients of its scores, have a row for each key.
template <typename T>
class AttentionBackward final : public Kernel {
  using V = Vec<T>;
  static constexpr Index lanes = kLanes<T>;

 public:
  AttentionBackward(const Request& request, const AttentionSizes& sizes)
      : sizes_(sizes), team_(team_for(request, 2 * sizes.effort())), block_(query_block<T>(sizes.queries)) {
    for (int each = 0; each < request.operand_count; ++each) heads_[each] = Heads(request.operands[each]);
    const Index keys = sizes.keys, width = sizes.width, count = std::min(block_, sizes.queries);
    const Matrix rows{kDTypeOf<T>, block_, 1};
    accumulates_ = sizes.group > 1 || sizes.queries > block_;
    const auto by_keys = [&](Operand gradient, Operand factor) {
      const Matrix& out = heads_[gradient].matrix;
      return Product<T>({{keys, width, count}, out, rows, heads_[factor].matrix, out, 1, accumulates_ ? 1. : 0.});
    };
    scoring_ = Product<T>({{keys, block_, width}, rows, heads_[kKey].matrix, rows});
    weight_grads_ = Product<T>({{keys, block_, width}, rows, heads_[kValue].matrix, rows});
    value_grads_ = by_keys(kValueGrad, kOutGrad);
    key_grads_ = by_keys(kKeyGrad, kQuery);
    query_grads_ =
        Product<T>({{count, width, keys}, heads_[kQueryGrad].matrix, rows.transposed(), heads_[kKey].matrix});
    pack_ = row_packer<T>(sizes.dtype);
    product_offset_ = round_up(((2 + sizes.has_mask) * keys + 2 * width) * block_ * sizeof(T), kCacheLine);
    part_bytes_ = product_offset_ +
                  std::max({scoring_.scratch_bytes(), weight_grads_.scratch_bytes(), value_grads_.scratch_bytes(),
                            key_grads_.scratch_bytes(), query_grads_.scratch_bytes()});
    scratch_bytes = team_.parts * part_bytes_;
    work = sizes.effort() / 2;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    std::atomic<bool> is_finite = true;
    team_.share(sizes_.batch * sizes_.key_heads, [&](int part, Index begin, Index end) {
      for (Index task = begin; task < end; ++task) {
        const Index entry = task / sizes_.key_heads, key_head = task % sizes_.key_heads;
        for (Index key = 0; accumulates_ && key < sizes_.keys; ++key) {
          for (Operand each : {kKeyGrad, kValueGrad}) {
            std::memset(heads_[each].at(data[each], entry, key_head, key), 0, sizes_.width * sizeof(T));
          }
        }
        for (Index head = key_head * sizes_.group; head < (key_head + 1) * sizes_.group; ++head) {
          for (Index first = 0; first < sizes_.queries; first += block_) {
            if (!add_block(data, entry, head, key_head, first, scratch + part * part_bytes_)) is_finite.store(false);
          }
        }
      }
    });
    return is_finite.load();
  }

 private:
  bool add_block(char* const* data, Index entry, Index head, Index key_head, Index first, char* scratch) const {
    const auto of_queries = [&](Operand each) { return heads_[each].at(data[each], entry, head, first); };
    const auto of_keys = [&](Operand each) { return heads_[each].at(data[each], entry, key_head); };
    const auto bytes = [](T* space) { return reinterpret_cast<char*>(space); };
    const Index block = block_, count = std::min(block, sizes_.queries - first), width = sizes_.width;
    const bool is_last = first + count == sizes_.queries;
    const Index keys = sizes_.is_causal && !is_last ? std::min(sizes_.keys, first + count) : sizes_.keys;
    T *weights = reinterpret_cast<T*>(scratch), *grads = weights + keys * block;
    T *columns = grads + keys * block, *outs = columns + width * block;
    char* spare = scratch + product_offset_;
    const auto transpose = [&](T* to, Operand each, Index rows) {
      pack_(to, block, of_queries(each), heads_[each].matrix.transposed(), rows, count);
    };
    MaskByKeys<T> mask;
    if (sizes_.has_mask)
      mask = {pack_, outs + width * block, block, of_queries(kMask), heads_[kMask].matrix, count, keys};

    const Extent by_queries{keys, round_up(count, lanes), width};
    transpose(columns, kQuery, width);
    scoring_.run({bytes(weights), of_keys(kKey), bytes(columns)}, by_queries, spare);
    transpose(columns, kOutGrad, width);
    weight_grads_.run({bytes(grads), of_keys(kValue), bytes(columns)}, by_queries, spare);
    transpose(outs, kOut, width);
    const T* logsumexp = reinterpret_cast<const T*>(of_queries(kLogSumExp));
    const V scale = splat<T>(sizes_.scale);
    for (Index column = 0; column < count; column += lanes) {
      V mean{}, logs{};
      for (Index row = 0; row < width; ++row) {
        mean = multiply_add(load(columns + row * block + column), load(outs + row * block + column), mean);
      }
      for (Index lane = 0; lane < std::min(lanes, count - column); ++lane) {
        logs[lane] = read<T>(logsumexp + (column + lane) * heads_[kLogSumExp].matrix.row_stride);
        if (!std::isfinite(logs[lane] + mean[lane])) return false;
      }
      const Index position = first + column, open = sizes_.is_causal ? position + 1 : keys;
      for (Index key = 0, at = column; key < keys; ++key, at += block) {
        const V score = load(weights + at) * scale;
        V weight = weight_of(mask.added_to(score, key, column) - logs);
        if (key >= open) weight = lane_numbers<T>() < splat<T>(key - position) ? V{} : weight;
        store(weights + at, weight);
        store(grads + at, weight * (load(grads + at) - mean) * scale);
      }
    }
    const Extent by_keys{keys, width, count};
    value_grads_.run({of_keys(kValueGrad), bytes(weights), of_queries(kOutGrad), of_keys(kValueGrad)}, by_keys, spare);
    key_grads_.run({of_keys(kKeyGrad), bytes(grads), of_queries(kQuery), of_keys(kKeyGrad)}, by_keys, spare);
    query_grads_.run({of_queries(kQueryGrad), bytes(grads), of_keys(kKey)}, {count, width, keys}, spare);
    // The last block has met every key, even those that the others left out.
    return !(sizes_.is_causal && is_last && first > 0) || sizes_.row_is_finite(of_queries(kQueryGrad));
  }

  AttentionSizes sizes_;
  Team team_;
  Index block_, product_offset_, part_bytes_;
  bool accumulates_;
  Heads heads_[kOperands];
  Product<T> scoring_, weight_grads_, value_grads_, key_grads_, query_grads_;
  Pack<T> pack_;
};

std::unique_ptr<Kernel> prepare_attention_backward(const Request& request) {
  const auto sizes = AttentionSizes::of(request, kQuery, kMask);
  if (!sizes || (request.has_rival && !sizes->beats_aten())) return {};
  const Layout* given = request.operands;
  Layout out_grad = given[kOutGrad];
  out_grad.strides[3] = 1;  // it may have any, and that of a sum has 0
  if (!sizes->suits_queries(given[kQueryGrad]) || !sizes->suits_queries(given[kOut]) ||
      !sizes->suits_queries(out_grad) || !sizes->suits_keys(given[kKeyGrad]) || !sizes->suits_keys(given[kValueGrad]) ||
      !sizes->suits_logsumexp(given[kLogSumExp])) {
    return {};
  }
  if (sizes->dtype == DType::kFloat32) return std::make_unique<AttentionBackward<float>>(request, *sizes);
  if (sizes->dtype == DType::kFloat64) return std::make_unique<AttentionBackward<double>>(request, *sizes);
  return {};
}

const Registration attention_backward("attention_backward", prepare_attention_backward);

}  // namespace
}  // namespace fastexec::products
