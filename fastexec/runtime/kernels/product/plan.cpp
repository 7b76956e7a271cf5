// How a product is computed: by which method, in which blocks, and what is packed and prefetched.

#include <limits>

#include "product/packing.h"
#include "product/tiles.h"

namespace fastexec::products {
namespace {

// What may be kept in each cache while another operand flows through it.
constexpr Index kL1Bytes = 16 << 10, kL2Bytes = 256 << 10;
// No lane adds up more terms than this before its sum is set aside, which keeps long sums accurate.
constexpr Index kLongestSum = 512;
// With more rows, 16-bit elements are widened once and not in each tile.
constexpr Index kWideningRows = 3, kWideningDotRows = 3 * kInnerGroups;

// Returns visit(S{}) for the type in which a matrix is stored whose sums are of T.
template <typename T, typename Visit>
auto for_stored(DType dtype, Visit visit) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kBFloat16) return visit(BFloat16{});
    if (dtype == DType::kFloat16) return visit(Float16{});
  }
  return visit(T{});
}

// The size of the fewest equal pieces of `count` that have at most `most` each, rounded up to whole units.
Index piece_of(Index count, Index most, Index unit) {
  return count <= most ? count : round_up(ceil_div(count, ceil_div(count, std::max(most, unit))), unit);
}

Problem flip(const Problem& p) {
  const Extent extent{p.extent.columns, p.extent.rows, p.extent.depth};
  return {extent, p.out.transposed(), p.b.transposed(), p.a.transposed(), p.bias.transposed(), p.alpha, p.beta};
}

// A dimension of size 1 counts as contiguous.
void normalise_strides(Matrix& matrix, Index rows, Index columns) {
  if (rows == 1) matrix.row_stride = 1;
  if (columns == 1) matrix.column_stride = 1;
}

template <typename T>
bool tiles_write_out(const Problem& p) {
  const bool plain_bias = p.beta == 0 || (p.beta == 1 && p.bias.column_stride <= 1);
  return p.out.dtype == kDTypeOf<T> && p.out.column_stride == 1 && p.alpha == 1 && plain_bias;
}

struct Choice {
  Index cost;  // in the time of one multiply-add of vectors
  Method method;
  bool packs_a, packs_b;
};

template <typename T>
Index packing_cost(const Matrix& matrix, Index rows, Index columns) {
  const Index vectors = rows * ceil_div(columns, kLanes<T>);
  if (matrix.column_stride == 1) return 40 + 3 * vectors + 3 * rows;
  return matrix.row_stride == 1 && rows >= 4 && kQuads<T> > 0 ? 60 + 6 * vectors : 40 + 3 * rows * columns;
}

template <typename T>
Choice cheapest(const Problem& p) {
  constexpr Index lanes = kLanes<T>, height = kQuads<T>;
  // No structured binding, since clang before 16 cannot capture one in a lambda.
  const Index m = p.extent.rows, n = p.extent.columns, k = p.extent.depth;
  const bool a_is_wide = p.a.dtype == kDTypeOf<T>, b_is_wide = p.b.dtype == kDTypeOf<T>;
  const Index vectors = ceil_div(n, lanes), fours = ceil_div(n, 4);
  const Index finishing = tiles_write_out<T>(p) ? 0 : 80 + m * (p.out.column_stride == 1 ? 4 * vectors + 8 : 5 * n);
  const auto choice = [&](Method method, Index tiles, bool packs_a, bool packs_b) {
    Index cost = tiles + finishing;
    if (packs_a) cost += packing_cost<T>(p.a, m, k);
    if (packs_b)
      cost += method == Method::kOuter ? packing_cost<T>(p.b, k, n) : packing_cost<T>(p.b.transposed(), n, k);
    return Choice{cost, method, packs_a, packs_b};
  };
  // With fewer than eight sums in a tile, each step waits for the one before.
  const Index narrow = std::max(m + m / 3, 8 * ceil_div(m, kOuterRows));
  const Index per_step = vectors / 2 * std::max<Index>(2 * m, m > 2 || vectors < 4 ? 8 : 4) + vectors % 2 * narrow;
  Choice best = choice(Method::kOuter, per_step * (k + 4) + (n % lanes ? 8 * m : 0), !a_is_wide,
                       p.b.column_stride != 1 || !(b_is_wide || (m <= kWideningRows && n % lanes == 0)));
  const auto consider = [&](Choice other) { best = other.cost < best.cost ? other : best; };
  const Index edge = n % 4 ? 24 * m : 0, dots = 4 * ceil_div(k, lanes);
  // A vector as long as a cache line straddles two unless it is aligned, and each further sweep pays for that again.
  const Index loading = kVectorBytes == kCacheLine && b_is_wide && m > kInnerGroups ? dots / 2 : dots / 12;
  consider(choice(Method::kDots, m * fours * (dots + loading + 10 + 2 * height) + edge,
                  !a_is_wide || p.a.column_stride != 1,
                  p.b.row_stride != 1 || !(b_is_wide || (m <= kWideningDotRows && k % lanes == 0))));
  if constexpr (std::is_same_v<T, float> && height > 1) {
    if (p.a.column_stride == 1 && m > 1) {
      const Index tiles = ceil_div(m, height) * fours * (round_up(k, 4) + 8 + 2 * height) + edge;
      consider(choice(Method::kQuads, tiles, true, p.b.row_stride != 1 || !b_is_wide));
    }
  }
  return best;
}

template <typename S>
auto sweeps_for(Method method) {
  using T = Wide<S>;
  using Table = void (*const[])(const Sweep<T>&, Index);
  static constexpr Table dots{inner_sweep<S, 1, 1>, inner_sweep<S, 2, 1>, inner_sweep<S, 3, 1>};
  if constexpr (std::is_same_v<S, float> && kQuads<S> > 1) {
    constexpr Index height = kQuads<S>;
    static constexpr Table quads{inner_sweep<S, 1, height>, inner_sweep<S, 2, height>, inner_sweep<S, 3, height>};
    if (method == Method::kQuads) return +quads;
  }
  if constexpr (is_half<S>) {
    static constexpr Table outer{outer_sweep<S, 1>, outer_sweep<S, 2>, outer_sweep<S, kWideningRows>};
    return method == Method::kOuter ? +outer : +dots;
  } else {
    static constexpr Table outer{outer_sweep<S, 1>, outer_sweep<S, 2>, outer_sweep<S, 3>,
                                 outer_sweep<S, 4>, outer_sweep<S, 5>, outer_sweep<S, kOuterRows>};
    return method == Method::kOuter ? +outer : +dots;
  }
}

}  // namespace

template <typename T>
Pack<T> row_packer(DType dtype) {
  return for_stored<T>(dtype, []<typename S>(S) { return &pack_rows<S>; });
}

template <typename T>
Finish<T> finisher(DType dtype) {
  return for_stored<T>(dtype, []<typename S>(S) { return &finish<S>; });
}

template <typename T>
Product<T>::Product(Problem problem, bool b_is_cold) {
  const Extent given = problem.extent;
  normalise_strides(problem.out, given.rows, given.columns);
  normalise_strides(problem.bias, given.rows, given.columns);
  normalise_strides(problem.a, given.rows, given.depth);
  normalise_strides(problem.b, given.depth, given.columns);
  const Problem other = flip(problem);
  const Choice straight = cheapest<T>(problem), turned = cheapest<T>(other);
  // Only b is prefetched, so the larger operand should be b.
  const Index larger = std::max(given.rows, given.columns) * given.depth * sizeof(T);
  const Index handicap = larger >= kStreamedBytes && given.rows < given.columns ? turned.cost / 4 : 0;
  flipped_ = turned.cost + handicap < straight.cost;
  const Choice choice = flipped_ ? turned : straight;
  const Problem& p = problem_ = flipped_ ? other : problem;
  const auto [m, n, k] = p.extent;

  method_ = choice.method;
  const bool is_outer = method_ == Method::kOuter;
  group_shift_ = method_ == Method::kQuads ? __builtin_ctz(kQuads<float>) : 0;
  tile_groups_ = is_outer ? kOuterRows : kInnerGroups;
  prefetches_ = (b_is_cold && !flipped_) || n * k * size_of(p.b.dtype) >= kStreamedBytes;
  // Large operands are packed even if they could be read where they lie: their strides may make them evict themselves.
  const Index b_bytes = n * k * sizeof(T);
  const bool is_large = is_outer && n >= 128 && (b_bytes > 4 * kL2Bytes ? m >= 32 : m >= 96 && b_bytes >= 2 * kL1Bytes);
  const bool packs_a = choice.packs_a || (is_large && (k > 256 || p.a.column_stride != 1));
  const bool packs_b = choice.packs_b || is_large;
  pack_a_ = packs_a ? row_packer<T>(p.a.dtype) : nullptr;
  pack_b_ = packs_b ? row_packer<T>(p.b.dtype) : nullptr;
  if constexpr (std::is_same_v<T, float> && kQuads<T> > 1) {
    if (method_ == Method::kQuads) pack_a_ = for_stored<T>(p.a.dtype, []<typename S>(S) { return &pack_quads<S>; });
  }
  finish_ = tiles_write_out<T>(p) ? nullptr : finisher<T>(p.out.dtype);
  sweeps_ = for_stored<T>(packs_b ? kDTypeOf<T> : p.b.dtype, [&]<typename S>(S) { return sweeps_for<S>(method_); });
  is_outer ? plan_outer_blocks(packs_b) : plan_inner_blocks();

  is_one_block_ = !finish_ && !prefetches_ && !streams_ && panel_ == m && block_ == n && band_ == k;

  // An odd number of cache lines from row to row spreads them over the sets of a cache.
  constexpr Index line = kCacheLine / sizeof(T);
  const auto padded = [](Index count) { return (ceil_div(count, line) | 1) * line; };
  strides_.out_stride = finish_ ? padded(strip_) : p.out.row_stride;
  strides_.addend_row_stride = p.bias.row_stride;
  strides_.addend_column_stride = p.beta == 0 || finish_ ? 1 : p.bias.column_stride;
  strides_.a_row_stride = packs_a ? padded(slab_) : p.a.row_stride;
  strides_.a_depth_stride = packs_a ? 1 : p.a.column_stride;
  if (is_outer) {
    strides_.b_stride = packs_b ? round_up(block_, line) : p.b.row_stride;
  } else {
    strides_.b_stride = packs_b ? padded(slab_) : p.b.column_stride;
  }
  b_offset_ = packs_a ? round_up(panel_, 4) * strides_.a_row_stride * sizeof(T) : 0;
  sums_offset_ = b_offset_ + (packs_b ? (is_outer ? slab_ : block_) * strides_.b_stride * sizeof(T) : 0);
  scratch_bytes_ = sums_offset_ + (finish_ ? panel_ * strides_.out_stride * sizeof(T) : 0);
}

// A tile's rows of a stay in L1 while a block of b passes from L2, and the next block comes from memory.
template <typename T>
void Product<T>::plan_inner_blocks() {
  constexpr Index size = sizeof(T);
  const auto [m, n, k] = problem_.extent;
  const Index tile_rows = tile_groups_ << group_shift_;
  // Tiles that are spread out store their sums one by one, which several rows repay only if b is not in L2.
  const bool may_be_in_l2 = n * k * size >= kStreamedBytes && n * k * size <= 2 * kL2Bytes;
  streams_ = prefetches_ && !pack_b_ && n >= 16 && m <= (may_be_in_l2 ? 2 : std::min<Index>(tile_rows, 8));
  slab_ = piece_of(k, streams_ ? 8 * kLongestSum : m <= tile_rows ? 16384 : 2048, 64);
  // With AVX-512, a tile's rows of a come from L2 for less than it costs to add up the lanes more often.
  const bool is_whole = m * k * size <= kL1Bytes || kVectorBytes == 64;
  band_ = piece_of(slab_, is_whole ? 4 * kLongestSum : (kL1Bytes + 2048) / size / std::min(m, tile_rows), 16);
  panel_ = m * k * size <= kL2Bytes ? m : piece_of(m, std::max<Index>(72, kL2Bytes / size / slab_), tile_rows);
  strip_ = finish_ && m * n * size > kL2Bytes ? piece_of(n, kL2Bytes / size / panel_, 64) : n;
  const bool passes_once = streams_ || (m <= tile_rows && band_ == k && !pack_b_ && !prefetches_);
  const bool fits = n * k * size <= (pack_b_ ? kL1Bytes : kStreamedBytes / 2);
  block_ = passes_once || fits ? strip_
                               : std::min(strip_, std::max<Index>(m > 96 || (kVectorBytes == 64 && m > 16) ? 32 : 16,
                                                                  2 * kL1Bytes / size / slab_ / 8 * 8));
  prefetches_ &= problem_.b.row_stride == 1 && problem_.b.column_stride == k && slab_ == k;
}

template <typename T>
void Product<T>::plan_outer_blocks(bool packs_b) {
  constexpr Index size = sizeof(T), tile_columns = kOuterVectors * kLanes<T>;
  const auto [m, n, k] = problem_.extent;
  streams_ = prefetches_ && !packs_b && m <= 3 && k <= 16384;
  if (packs_b) {
    // A block of b stays in L1 while a panel of a passes from L2.
    band_ = slab_ = piece_of(k, 1024 / size, 16);
    panel_ = m * k * size <= kL2Bytes ? m : piece_of(m, kL2Bytes / size / slab_, kOuterRows);
    strip_ = finish_ && m * n * size > 4 * kL2Bytes ? piece_of(n, 4 * kL2Bytes / size / panel_, 64) : n;
    const bool fits = n * k * size <= kL1Bytes;
    block_ =
        fits ? strip_ : std::min(strip_, std::max<Index>(1, kL1Bytes / size / slab_ / tile_columns) * tile_columns);
    prefetches_ &= problem_.b.row_stride == 1 || problem_.b.column_stride == 1;
    return;
  }
  // Walking down a wide b would touch a new page at each step, so it is read in shallow bands, along its rows.
  const bool is_wide = n >= 128 && (prefetches_ || n * k * size > 2 * kL1Bytes) && k <= 16384;
  slab_ = pack_a_ ? piece_of(k, 2048, 64) : k;
  band_ = piece_of(slab_, !is_wide ? kLongestSum / 2 : !prefetches_ || m > 12 ? 32 : m > 4 ? 16 : 8, 4);
  panel_ = pack_a_ || finish_ || band_ < k ? piece_of(m, 96, kOuterRows) : m;
  block_ = strip_ = piece_of(n, m <= 2 ? 4096 : m <= 12 ? 1024 : 512, 64);
}

template <typename T>
void Product<T>::run_in_blocks(Addresses at, Extent extent, char* scratch) const {
  const Problem& p = problem_;
  for (Index row = 0; row < extent.rows; row += panel_) {
    const Index rows = std::min(panel_, extent.rows - row);
    Sweep<T> sweep = strides_;
    for (Index first = 0; first < extent.columns; first += strip_) {
      const Index columns = std::min(strip_, extent.columns - first);
      char* out = at.out + p.out.bytes_to(row, first);
      const char* bias = p.beta == 0 ? nullptr : at.bias + p.bias.bytes_to(row, first);
      T* sums = reinterpret_cast<T*>(finish_ ? scratch + sums_offset_ : out);
      for (Index k = 0; k < extent.depth; k += slab_) {
        const Index depth = std::min(slab_, extent.depth - k);
        if (first == 0 || depth < extent.depth) sweep.a = left(at.a + p.a.bytes_to(row, k), rows, depth, scratch);
        const T* addend = k > 0 ? sums : finish_ ? nullptr : reinterpret_cast<const T*>(bias);
        sweep.addend_row_stride = k > 0 ? sweep.out_stride : strides_.addend_row_stride;
        sweep.addend_column_stride = k > 0 ? 1 : strides_.addend_column_stride;
        for (Index column = 0; column < columns; column += block_) {
          sweep.out = sums + column;
          sweep.addend = addend ? addend + column * sweep.addend_column_stride : nullptr;
          const Extent block{rows, std::min(block_, columns - column), depth};
          const char* b = at.b + p.b.bytes_to(k, first + column);
          streams_ ? run_in_streams(sweep, block, b) : run_block(sweep, block, b, scratch);
        }
      }
      if (finish_) finish_(p, out, bias, sums, sweep.out_stride, rows, columns);
    }
  }
}

template <typename T>
void Product<T>::run_block(Sweep<T> start, Extent block, const char* b, char* scratch) const {
  const Matrix& stored = problem_.b;
  const bool is_outer = method_ == Method::kOuter;
  const Index size = size_of(stored.dtype), sweeps = ceil_div(block.rows, tile_groups_ << group_shift_);
  const Index b_step = (is_outer ? start.b_stride : 1) * (pack_b_ ? sizeof(T) : size);
  start.b = right(b, block.depth, block.columns, scratch);
  start.columns = block.columns;
  // Each sweep prefetches its share of what is read next, so that memory is busy all the time.
  Index ahead_per_sweep = 0, ahead_per_band = 0;
  if (prefetches_ && !is_outer) {
    const Index width = inner_tile_width(((block.rows - 1) >> group_shift_) ? kInnerGroups : 1);
    start.ahead = b + stored.bytes_to(0, block_);
    start.ahead_step = ceil_div(width * (kLanes<T> >> group_shift_) * size, sweeps);
    ahead_per_band = block.columns * band_ * size;
    ahead_per_sweep = ahead_per_band / sweeps;
  }
  Prefetcher prefetcher;
  if (prefetches_ && is_outer) start.prefetcher = &prefetcher;
  const Index tiles = sweeps * ceil_div(block.columns, widest_tile(block.rows) * kLanes<T>);
  for (Index k = 0; k < block.depth; k += band_) {
    if (start.prefetcher && stored.column_stride == 1) {
      const char* next = b + (pack_b_ ? stored.bytes_to(0, block_) : stored.bytes_to(k + band_, 0));
      prefetcher = {next, block.columns * size, stored.bytes_to(1, 0), band_, tiles};
    } else if (start.prefetcher) {
      prefetcher = {b + stored.bytes_to(0, block_), block.depth * size, stored.bytes_to(0, 1), block_, tiles};
    }
    Sweep<T> sweep = start;
    sweep.depth = std::min(band_, block.depth - k);
    sweep_rows(sweep, block.rows, ahead_per_sweep);
    start.a += band_ * start.a_depth_stride << group_shift_;
    start.b += band_ * b_step;
    start.ahead += ahead_per_band;
    start.add_to_out();
  }
}

// With few rows memory sets the time, and it is fastest when it serves several streams that lie far apart. An odd
// distance keeps them out of each other's way in the cache.
template <typename T>
void Product<T>::run_in_streams(Sweep<T> start, Extent block, const char* b) const {
  const bool is_outer = method_ == Method::kOuter;
  const Index streams = is_outer ? 8 : inner_tile_width(((block.rows - 1) >> group_shift_) + 1);
  const Index length = (is_outer ? block.depth : block.columns) / streams, gap = length ? (length - 1) | 1 : 0;
  start.b = b;
  start.columns = block.columns;
  start.depth = block.depth;
  if (is_outer) {
    for (Index k = 0; k < gap; ++k) {
      Sweep<T> sweep = start;
      sweep.a += k * start.a_depth_stride;
      sweep.b += problem_.b.bytes_to(k, 0);
      sweep.depth = streams;
      sweep.a_depth_stride *= gap;
      sweep.b_stride *= gap;
      sweep_rows(sweep, block.rows, 0);
      start.add_to_out();
    }
    start.a += gap * streams * start.a_depth_stride;
    start.b += problem_.b.bytes_to(gap * streams, 0);
    start.depth -= gap * streams;
  } else if (gap) {
    Sweep<T> sweep = start;
    sweep.spread = gap;

    sweep_rows(sweep, block.rows, 0);
    start.out += gap * streams;
    if (start.addend) start.addend += gap * streams * start.addend_column_stride;
    start.b += problem_.b.bytes_to(0, gap * streams);
    start.columns -= gap * streams;
  }
  if (start.depth && start.columns) sweep_rows(start, block.rows, 0);
}

template class Product<float>;
template class Product<double>;
template Pack<float> row_packer<float>(DType);
template Pack<double> row_packer<double>(DType);
template Finish<float> finisher<float>(DType);
template Finish<double> finisher<double>(DType);

Rival rival_for([[maybe_unused]] DType dtype) {
#ifdef __AVX2__
  // Without instructions for the 16-bit types, ATen has plain loops for them. MKL is at its best on Intel only.
  if (dtype == DType::kFloat16) return __builtin_cpu_is("amd") || kVectorBytes < 64 ? Rival::kSlow : Rival::kLevel;
  if (dtype == DType::kBFloat16) return __builtin_cpu_supports("avx512bf16") ? Rival::kLevel : Rival::kSlow;
  return __builtin_cpu_is("amd") ? Rival::kSlow : Rival::kLevel;
#else
  return Rival::kFaster;
#endif
}

}  // namespace fastexec::products
