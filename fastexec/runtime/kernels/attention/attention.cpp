// The kernel "attention". Its operands are out, logsumexp, query, key, value and perhaps a mask, expanded to rank 4.

#include "attention/attention.h"

#include <utility>

namespace fastexec::products {
namespace {

template <typename T>
class Attention final : public Kernel {
  using V = Vec<T>;
  static constexpr Index lanes = kLanes<T>;
  static constexpr T kHidden = -std::numeric_limits<T>::infinity();

 public:
  Attention(const Request& request, const AttentionSizes& sizes)
      : sizes_(sizes),
        out_(request.operands[0]),
        logsumexp_(request.operands[1]),
        query_(request.operands[2]),
        key_(request.operands[3]),
        value_(request.operands[4]),
        mask_(sizes.has_mask ? Heads(request.operands[5]) : Heads()),
        team_(team_for(request, sizes.effort())) {
    // When decoding, the heads of a group are rows of one matrix, so that their keys are read once.
    if (sizes.queries == 1 && !sizes.is_causal) {
      for (Heads* each : {&out_, &logsumexp_, &query_, &mask_}) {
        each->matrix.row_stride = each->head_step / size_of(each->matrix.dtype);
        each->head_step *= sizes.group;
      }
      sizes_.queries = std::exchange(sizes_.group, 1);
    }
    const Index queries = sizes_.queries, keys = sizes.keys, width = sizes.width;
    // Lanes along the queries need no sums across a vector, but few queries leave most of them idle.
    along_queries_ = ceil_div(queries, lanes) * keys <= queries * (keys * 5 / 4 / lanes + 2);
    block_ = along_queries_ ? query_block<T>(queries) : std::min<Index>(queries, 24);
    blocks_ = ceil_div(queries, block_);
    stride_ = along_queries_ ? block_ : round_up(keys, 16) | 16;
    const Matrix rows{kDTypeOf<T>, stride_, 1};
    // A cache of keys and values has been pushed out by the weights since it was last read.
    const bool is_cold = queries < keys / 8 && keys * width >= 4096;
    // Keys and values that many blocks read are copied together: where they lie, their rows evict each other.
    const Index reads = blocks_ * sizes_.group;
    dense_stride_ =
        along_queries_ && (reads > 2 || (reads > 1 && size_of(sizes.dtype) == 2)) ? round_up(width, lanes) : 0;
    const Matrix dense{kDTypeOf<T>, dense_stride_, 1};
    const Matrix &key = dense_stride_ ? dense : key_.matrix, &value = dense_stride_ ? dense : value_.matrix;
    if (along_queries_) {
      scoring_ = Product<T>({{keys, block_, width}, rows, key, rows});
    } else {
      scoring_ = Product<T>({{block_, keys, width}, rows, query_.matrix, key.transposed()}, is_cold);
    }
    const Matrix weights = along_queries_ ? rows.transposed() : rows;
    mixing_ =
        Product<T>({{std::min(block_, queries), width, keys}, out_.matrix, weights, value}, is_cold && !dense_stride_);
    pack_ = row_packer<T>(sizes.dtype);
    pack_mask_ = row_packer<T>(mask_.matrix.dtype);
    const Index scores_bytes = round_up((along_queries_ ? keys : block_) * stride_ * sizeof(T), kCacheLine);
    mask_offset_ = scores_bytes;
    query_offset_ = mask_offset_ + (sizes.has_mask ? scores_bytes : 0);
    key_offset_ = query_offset_ + (along_queries_ ? round_up(width * stride_ * sizeof(T), kCacheLine) : 0);
    value_offset_ = key_offset_ + round_up(keys * dense_stride_ * sizeof(T), kCacheLine);
    product_offset_ = 2 * value_offset_ - key_offset_;
    part_bytes_ = product_offset_ + std::max(scoring_.scratch_bytes(), mixing_.scratch_bytes());
    scratch_bytes = team_.parts * part_bytes_;
    work = sizes.effort() / 4;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    std::atomic<bool> is_finite = true;
    const Index heads = sizes_.key_heads * sizes_.group;
    team_.share(sizes_.batch * heads * blocks_, [&](int part, Index begin, Index end) {
      Place place{};
      if (begin) place = {begin / blocks_ / heads, begin / blocks_ % heads, begin % blocks_ * block_};
      Packed packed;
      for (Index task = begin; task < end; ++task) {
        if (!attend(data, place, packed, scratch + part * part_bytes_)) return is_finite.store(false);
        if ((place.first += block_) < sizes_.queries) continue;
        place.first = 0;
        if (++place.head == heads) place = {place.entry + 1, 0, 0};
      }
    });
    return is_finite.load();
  }

 private:
  struct Place {
    Index entry, head, first;
  };

  // What is in the scratch memory from the block before. Heads usually share their mask.
  struct Packed {
    const char *key = nullptr, *value = nullptr, *mask = nullptr;
    Index first = 0;
    MaskByKeys<T> mask_by_keys;
  };

  bool attend(char* const* data, Place place, Packed& packed, char* scratch) const {
    const auto [entry, head, first] = place;
    const Index count = std::min(block_, sizes_.queries - first), width = sizes_.width;
    const Index key_head = sizes_.group == 1 ? head : head / sizes_.group;
    const bool is_last = first + count == sizes_.queries;
    const Index keys = sizes_.is_causal && !is_last ? std::min(sizes_.keys, first + count) : sizes_.keys;
    const char *query = query_.at(data[2], entry, head, first), *key = key_.at(data[3], entry, key_head);
    const char* value = value_.at(data[4], entry, key_head);
    if (dense_stride_) {
      const auto densely = [&](const char* from, const Heads& heads, const char*& known, Index offset) {
        if (std::exchange(known, from) != from)
          pack_(reinterpret_cast<T*>(scratch + offset), dense_stride_, from, heads.matrix, sizes_.keys, width);
        return scratch + offset;
      };
      key = densely(key, key_, packed.key, key_offset_);
      value = densely(value, value_, packed.value, value_offset_);
    }
    T *scores = reinterpret_cast<T*>(scratch), *mask_space = reinterpret_cast<T*>(scratch + mask_offset_);
    T* logsumexp = reinterpret_cast<T*>(logsumexp_.at(data[1], entry, head, first));
    if (sizes_.has_mask) {
      const char* source = mask_.at(data[5], entry, head, first);
      if (source != packed.mask || first != packed.first) {
        if (along_queries_) {
          packed.mask_by_keys = {pack_mask_, mask_space, stride_, source, mask_.matrix, count, keys};
        } else {
          pack_mask_(mask_space, stride_, source, mask_.matrix, mask_.matrix.row_stride ? count : 1, keys);
        }
      }
      packed.mask = source;
      packed.first = first;
    }
    bool is_finite = true;
    if (along_queries_) {
      char* columns = scratch + query_offset_;
      pack_(reinterpret_cast<T*>(columns), stride_, query, query_.matrix.transposed(), width, count);
      scoring_.run({scratch, key, columns}, {keys, round_up(count, lanes), width}, scratch + product_offset_);
      for (Index column = 0; column < count; column += lanes) {
        const V logs = softmax_of_columns(scores + column, keys, packed.mask_by_keys, first, column);
        for (Index lane = 0; lane < std::min(lanes, count - column); ++lane) {
          write<T>(logsumexp + (column + lane) * logsumexp_.matrix.row_stride, logs[lane]);
          is_finite &= logs[lane] == logs[lane];
        }
      }
    } else {
      scoring_.run({scratch, query, key}, {count, keys, width}, scratch + product_offset_);
      for (Index row = 0; row < count; ++row) {
        const T* offsets = sizes_.has_mask ? mask_space + (mask_.matrix.row_stride ? row * stride_ : 0) : nullptr;
        const Index visible = sizes_.is_causal ? std::min(keys, first + row + 1) : keys;
        const T log = softmax_of_row(scores + row * stride_, keys, visible, offsets);
        write(logsumexp + row * logsumexp_.matrix.row_stride, log);
        is_finite &= log == log;
      }
    }
    char* out = out_.at(data[0], entry, head, first);
    mixing_.run({out, scratch, value}, {count, width, keys}, scratch + product_offset_);
    // The last block has met every value, even those that the others left out.
    return is_finite && !(sizes_.is_causal && is_last && blocks_ > 1 && !sizes_.row_is_finite(out));
  }

  // Both of these turn scores into weights and return the logsumexp. A NaN may be missing from the peak, but it reaches
  // the total. A query that sees no key gets zeros, as in eager.
  V softmax_of_columns(T* scores, Index keys, MaskByKeys<T> mask, Index first, Index column) const {
    const Index stride = stride_, position = first + column;
    const Index open = sizes_.is_causal ? std::min(keys, position + 1) : keys;
    const Index visible = sizes_.is_causal ? std::min(keys, position + lanes) : keys;
    const V scale = splat<T>(sizes_.scale), hidden = splat(kHidden);
    V peak = hidden;
    for (Index key = 0; key < visible; ++key) {
      V score = load(scores + key * stride) * scale;
      if (key >= open) score = lane_numbers<T>() < splat<T>(key - position) ? hidden : score;
      score = mask.added_to(score, key, column);
      store(scores + key * stride, score);
      peak = at_least(peak, score);
    }
    peak = peak == hidden ? V{} : peak;
    V total{};
    for (Index key = 0; key < visible; ++key) {
      const V weight = weight_of(load(scores + key * stride) - peak);
      store(scores + key * stride, weight);
      total += weight;
    }
    total = total == V{} ? splat<T>(1) : total;
    const V inverse = 1 / total;
    for (Index key = 0; key < keys; ++key) {
      store(scores + key * stride, key < visible ? load(scores + key * stride) * inverse : V{});
    }
    return peak + log(total);
  }

  T softmax_of_row(T* scores, Index keys, Index visible, const T* mask) const {
    const V scale = splat<T>(sizes_.scale), hidden = splat(kHidden);
    V peaks = hidden;
    for (Index key = 0; key < visible; key += lanes) {
      V score = load(scores + key) * scale;
      if (mask) score += load(mask + key);
      if (key + lanes > visible) score = lane_numbers<T>() < splat<T>(visible - key) ? score : hidden;
      store(scores + key, score);
      peaks = at_least(peaks, score);
    }
    T peak = fold(peaks, [](auto low, auto high) { return low < high ? high : low; });
    if (peak == kHidden) peak = 0;
    V totals{};
    for (Index key = 0; key < visible; key += lanes) {
      const V weights = weight_of(load(scores + key) - peak);
      store(scores + key, weights);
      totals += weights;
    }
    T total = sum_of_lanes(totals);
    if (total == 0) total = 1;
    const T inverse = 1 / total;
    for (Index key = 0; key < keys; key += lanes)
      store(scores + key, key < visible ? load(scores + key) * inverse : V{});
    return peak + std::log(total);
  }

  AttentionSizes sizes_;
  Heads out_, logsumexp_, query_, key_, value_, mask_;
  Team team_;
  bool along_queries_;
  Index block_, blocks_, stride_, dense_stride_;
  Index mask_offset_, query_offset_, key_offset_, value_offset_, product_offset_, part_bytes_;
  Product<T> scoring_, mixing_;
  Pack<T> pack_, pack_mask_;
};

std::unique_ptr<Kernel> prepare_attention(const Request& request) {
  const auto sizes = AttentionSizes::of(request, 2, 5);
  if (!sizes || !sizes->suits_queries(request.operands[0]) || !sizes->suits_logsumexp(request.operands[1])) return {};
  if (request.has_rival && !sizes->beats_aten()) return {};
  return for_floating(sizes->dtype, [&]<typename S>(S) -> std::unique_ptr<Kernel> {
    return std::make_unique<Attention<Wide<S>>>(request, *sizes);
  });
}

const Registration attention("attention", prepare_attention);

}  // namespace
}  // namespace fastexec::products
