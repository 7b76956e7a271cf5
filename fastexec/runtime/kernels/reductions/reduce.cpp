// Reductions over any dimensions. Operands: the result, with size 1 in those dimensions, and the input.
//
// Long reductions are halved until a leaf is left, so the error of a sum grows with the logarithm of its length.

#include <atomic>
#include <bit>
#include <cmath>
#include <limits>

#include "common/nest.h"
#include "common/staging.h"

namespace fastexec {
namespace {

template <typename T>
using Limits = std::numeric_limits<T>;

struct Sum {
  template <typename T>
  static constexpr T kNeutral = 0;
  static FASTEXEC_INLINE auto term(auto x) { return x; }
  static FASTEXEC_INLINE auto join(auto a, auto b) { return a + b; }
};

struct SumOfSquares : Sum {
  static FASTEXEC_INLINE auto term(auto x) { return x * x; }
};

struct Product : Sum {
  template <typename T>
  static constexpr T kNeutral = 1;
  static FASTEXEC_INLINE auto join(auto a, auto b) { return a * b; }
};

struct Maximum : Sum {
  template <typename T>
  static constexpr T kNeutral = Limits<T>::has_infinity ? -Limits<T>::infinity() : Limits<T>::lowest();
  static FASTEXEC_INLINE auto join(auto a, auto b) { return b != b ? b : b > a ? b : a; }
};

struct Minimum : Sum {
  template <typename T>
  static constexpr T kNeutral = Limits<T>::has_infinity ? Limits<T>::infinity() : Limits<T>::max();
  static FASTEXEC_INLINE auto join(auto a, auto b) { return b != b ? b : b < a ? b : a; }
};

// A leaf gives `count` results, each of `length` terms. Either its terms are contiguous and its results are `stride`
// bytes apart ("along"), or the other way round ("across").
template <typename T>
using Leaf = void (*)(T* out, const char* in, Index count, Index length, Index stride);

template <typename T, typename Op>
struct Leaves {
  using V = Vec<T>;
  static constexpr Index kWidth = kLanes<T>;

  static FASTEXEC_INLINE V joined(V sum, const char* in) { return Op::join(sum, Op::term(read<V>(in))); }

  static void along(T* out, const char* in, Index count, Index length, Index stride) {
    const V neutral = splat(Op::template kNeutral<T>);
    const Index rest = length % kWidth, bytes = (length - rest) * sizeof(T);
    const auto is_inside = first_lanes<T>(rest);
    for (Index row = 0; row < count; ++row, in += stride) {
      V sum = neutral;
      Index at = 0;
      if (bytes >= 4 * kVectorBytes) {
        V sums[4] = {neutral, neutral, neutral, neutral};
        for (; at + 4 * kVectorBytes <= bytes; at += 4 * kVectorBytes) {
          FASTEXEC_UNROLL for (int k = 0; k < 4; ++k) sums[k] = joined(sums[k], in + at + k * kVectorBytes);
        }
        sum = Op::join(Op::join(sums[0], sums[1]), Op::join(sums[2], sums[3]));
      }
      for (; at < bytes; at += kVectorBytes) sum = joined(sum, in + at);
      if (rest) sum = Op::join(sum, is_inside ? Op::term(load(reinterpret_cast<const T*>(in + at), rest)) : neutral);
      write(out + row, fold(sum, [](auto a, auto b) { return Op::join(a, b); }));
    }
  }

  static void across(T* out, const char* in, Index count, Index length, Index stride) {
    const V neutral = splat(Op::template kNeutral<T>);
    for (; count >= 4 * kWidth; count -= 4 * kWidth, out += 4 * kWidth, in += 4 * kVectorBytes) {
      V sums[4] = {neutral, neutral, neutral, neutral};
      for (Index row = 0; row < length; ++row) {
        FASTEXEC_UNROLL for (int k = 0; k < 4; ++k) sums[k] = joined(sums[k], in + row * stride + k * kVectorBytes);
      }
      FASTEXEC_UNROLL for (int k = 0; k < 4; ++k) store(out + k * kWidth, sums[k]);
    }
    for (; count > 0; count -= kWidth, out += kWidth, in += kVectorBytes) {
      const Index lanes = std::min(count, kWidth);
      const auto term = [&](Index row) { return Op::term(load(reinterpret_cast<const T*>(in + row * stride), lanes)); };
      V even = neutral, odd = length % 2 ? Op::join(neutral, term(length - 1)) : neutral;
      for (Index row = 0; row + 1 < length; row += 2) {
        even = Op::join(even, term(row));
        odd = Op::join(odd, term(row + 1));
      }
      store(out, Op::join(even, odd), lanes);
    }
  }

  static void merge(T* into, const T* other, Index count) {
    for (Index at = 0; at < count; at += kWidth) store(into + at, Op::join(load(into + at), load(other + at)));
  }
};

enum class Finish { kNothing, kMean, kRoot, kRefuseTies };

template <typename T>
struct Reduction : Kernel {
  static constexpr Index kStrip = 512;  // results that are computed together
  static constexpr Index kLeafAcross = 64, kLeafAlong = 4 * kLeafAcross * kLanes<T>;

  Nest<2> kept;  // the result's strides, then the input's
  Nest<1> reduced;
  Staging<T> results, terms;
  Leaf<T> leaf;
  void (*merge)(T*, const T*, Index);
  Finish finish;
  Team team;
  Index longest_leaf, staged_bytes, part_bytes;
  bool is_across, is_staged, is_one_leaf, shares_terms;

  bool prepare(const Request& request, Leaf<T> along, Leaf<T> across) {
    const Layout &out = request.operands[0], &in = request.operands[1];
    results = Staging<T>(out.dtype), terms = Staging<T>(in.dtype);
    if (!results || !terms || out.rank != in.rank) return false;
    for (int dim = in.rank - 1; dim >= 0; --dim) {
      if (out.sizes[dim] == in.sizes[dim]) {
        kept.add(in.sizes[dim], {byte_stride(out, dim), byte_stride(in, dim)});
      } else if (out.sizes[dim] == 1) {
        reduced.add(in.sizes[dim], {byte_stride(in, dim)});
      } else {
        return false;
      }
    }
    kept.follow(1), kept.join(), reduced.follow(0), reduced.join();
    if (reduced.count == 0) reduced.rank = 1, reduced.axes[0].size = 0;
    const auto& outer = kept.axes[0];
    auto& inner = reduced.axes[0];
    if (reduced.rank > 1 && inner.size * outer.size < 32 && reduced.axes[1].size > inner.size) {
      std::swap(inner, reduced.axes[1]);  // or each leaf would have too little to do
    }
    const Index item = size_of(in.dtype), result_step = outer.strides[1], term_step = inner.strides[0];
    is_across =
        outer.size > 1 && (inner.size == 1 || result_step < term_step ? result_step == item || outer.size >= kLanes<T>
                                                                      : inner.size < 6 && outer.size >= kLanes<T>);
    is_staged = terms.converts || (is_across ? result_step != item : term_step != item && inner.size > 1);
    leaf = is_across ? across : along;
    // Rows that lie far apart are streams for the prefetcher, which follows only a few.
    longest_leaf = !is_across ? kLeafAlong : term_step >= 2048 ? kLeafAcross / 8 : kLeafAcross;
    work = kept.count * reduced.count;
    team = Team(request, work >= kWorkForThreads);
    shares_terms = team.parts > 1 && kept.rank == 1 && kept.count <= kStrip &&
                   reduced.axes[reduced.rank - 1].size >= std::max<Index>(team.parts, kept.count);
    is_one_leaf = !is_staged && !results.converts && team.parts == 1 && kept.rank == 1 && reduced.rank == 1 &&
                  inner.size <= longest_leaf && (outer.strides[0] == sizeof(T) || outer.size == 1);
    const Index staged_width = is_across ? round_up(std::min(outer.size, kStrip), kLanes<T>) : 1;
    staged_bytes = is_staged ? round_up(std::min(inner.size, longest_leaf) * staged_width * sizeof(T), 64) : 0;
    const Index depth = std::bit_width(static_cast<uint64_t>(reduced.count)) + reduced.rank;
    part_bytes = staged_bytes + depth * kStrip * sizeof(T);
    scratch_bytes = is_one_leaf ? 0 : team.parts * part_bytes;
    return true;
  }

  // Reduces `length` steps of one axis, and all of the axes inside it. The strips after `out` are free.
  void descend(T* out, const char* in, Index count, int axis, Index length, T* staged) const {
    const Index term_step = reduced.axes[axis].strides[0], result_step = kept.axes[0].strides[1];
    if (length > (axis ? 1 : longest_leaf)) {
      const Index half = axis ? length / 2 : round_up(length / 2, longest_leaf / 2);
      descend(out, in, count, axis, half, staged);
      descend(out + kStrip, in + half * term_step, count, axis, length - half, staged);
      merge(out, out + kStrip, count);
    } else if (axis) {
      descend(out, in, count, axis - 1, reduced.axes[axis - 1].size, staged);
    } else if (!is_staged) {
      leaf(out, in, count, length, is_across ? term_step : result_step);
    } else if (is_across) {
      terms.fetch(staged, in, {length, term_step, count, result_step});
      leaf(out, reinterpret_cast<char*>(staged), count, length, round_up(count, kLanes<T>) * sizeof(T));
    } else {
      for (Index row = 0; row < count; ++row) {
        terms.fetch(staged, in + row * result_step, {1, 0, length, term_step});
        leaf(out + row, reinterpret_cast<char*>(staged), 1, length, 0);
      }
    }
  }

  bool finished(T* out, Index count) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (finish == Finish::kMean) {
        const T divisor = reduced.count;
        Index at = 0;
        for (; at + kLanes<T> <= count; at += kLanes<T>) store(out + at, load(out + at) / divisor);
        for (; at < count; ++at) write(out + at, read<T>(out + at) / divisor);
      } else if (finish == Finish::kRoot) {
        for (Index at = 0; at < count; ++at) write(out + at, std::sqrt(read<T>(out + at)));
      } else if (finish == Finish::kRefuseTies) {
        // Which zero or NaN eager returns depends on its order of comparisons.
        return std::all_of(out, out + count, [](const T& each) { return std::abs(read<T>(&each)) > 0; });
      }
    }
    return true;
  }

  bool deliver(char* out, T* strip, Index count) const {
    const bool is_done = finished(strip, count);
    results.put(out, strip, {1, 0, count, kept.axes[0].strides[0]});
    return is_done;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    if (!is_one_leaf) return run_in_strips(data[0], data[1], scratch);
    T* out = reinterpret_cast<T*>(data[0]);
    leaf(out, data[1], kept.count, reduced.count, is_across ? reduced.axes[0].strides[0] : kept.axes[0].strides[1]);
    return finished(out, kept.count);
  }

  __attribute__((noinline)) bool run_in_strips(char* out, const char* in, char* scratch) const {
    const int top = reduced.rank - 1;
    const auto& outermost = reduced.axes[top];
    const auto staged = [&](int part) { return reinterpret_cast<T*>(scratch + part * part_bytes); };
    const auto strip = [&](int part) { return staged(part) + staged_bytes / sizeof(T); };
    if (shares_terms) {
      team.share(outermost.size, [&](int part, Index begin, Index end) {
        descend(strip(part), in + begin * outermost.strides[0], kept.count, top, end - begin, staged(part));
      });
      for (int part = 1; part < team.parts; ++part) merge(strip(0), strip(part), kept.count);
      return deliver(out, strip(0), kept.count);
    }
    std::atomic<bool> is_done = true;
    team.share(kept.count, [&](int part, Index begin, Index end) {
      kept.runs(begin, end, [&](const auto& offsets, Index length) {
        const auto& steps = kept.axes[0].strides;
        for (Index at = 0; at < length; at += kStrip) {
          const Index count = std::min(kStrip, length - at);
          descend(strip(part), in + offsets[1] + at * steps[1], count, top, outermost.size, staged(part));
          if (!deliver(out + offsets[0] + at * steps[0], strip(part), count)) is_done = false;
        }
      });
    });
    return is_done;
  }
};

template <typename T, typename Op>
std::unique_ptr<Kernel> prepare_as(const Request& request, Finish finish) {
  std::unique_ptr<Reduction<T>> kernel(new Reduction<T>);
  kernel->merge = Leaves<T, Op>::merge;
  kernel->finish = finish;
  return kernel->prepare(request, Leaves<T, Op>::along, Leaves<T, Op>::across) ? std::move(kernel) : nullptr;
}

// The result's dtype decides in which type it computes.
template <typename Op, Finish kFinish = Finish::kNothing>
std::unique_ptr<Kernel> prepare(const Request& request) {
  if (request.operand_count != 2) return nullptr;
  const DType dtype = request.operands[0].dtype;
  if constexpr (std::is_same_v<Op, Maximum> || std::is_same_v<Op, Minimum>) {
    if (dtype == DType::kBool) return prepare_as<uint8_t, Op>(request, kFinish);
  }
  if constexpr (!std::is_same_v<Op, SumOfSquares>) {
    if (dtype == DType::kInt64) return prepare_as<int64_t, Op>(request, kFinish);
  }
  return dtype == DType::kFloat64 ? prepare_as<double, Op>(request, kFinish) : prepare_as<float, Op>(request, kFinish);
}

const Registration kReductions[] = {
    {"sum", prepare<Sum>},
    {"mean", prepare<Sum, Finish::kMean>},
    {"mean_square", prepare<SumOfSquares, Finish::kMean>},
    {"sum_of_squares", prepare<SumOfSquares>},
    {"norm", prepare<SumOfSquares, Finish::kRoot>},
    {"prod", prepare<Product>},
    {"amax", prepare<Maximum>},
    {"amin", prepare<Minimum>},
    {"exact_amax", prepare<Maximum, Finish::kRefuseTies>},
    {"exact_amin", prepare<Minimum, Finish::kRefuseTies>},
};

}  // namespace
}  // namespace fastexec
