// Matrix products on one thread, planned once for their sizes and strides. Attention and convolutions build on them.

#pragma once

#include <algorithm>

#include "arch/vector.h"

namespace fastexec::products {

// A b of this many bytes is unlikely to be in the core's own caches, so it is prefetched.
constexpr Index kStreamedBytes = 192 << 10;

// Into L2 only: L1 can wait for few lines at a time, and the loads of a need those slots.
FASTEXEC_INLINE void prefetch(const char* address) { __builtin_prefetch(address, 0, 2); }

template <typename T>
constexpr DType kDTypeOf = std::is_same_v<T, double> ? DType::kFloat64 : DType::kFloat32;

struct Matrix {
  DType dtype = DType::kFloat32;
  Index row_stride = 0, column_stride = 0;

  Matrix transposed() const { return {dtype, column_stride, row_stride}; }
  Index bytes_to(Index row, Index column) const { return (row * row_stride + column * column_stride) * size_of(dtype); }
};

// The last two dimensions of a tensor.
inline Matrix matrix_of(const Layout& layout) {
  return {layout.dtype, layout.strides[layout.rank - 2], layout.strides[layout.rank - 1]};
}

struct Extent {
  Index rows, columns, depth;
};

// out = alpha * a @ b + beta * bias. With a beta of 0 there is no bias. The bias may be `out` itself.
struct Problem {
  Extent extent;
  Matrix out, a, b, bias = {};
  double alpha = 1, beta = 0;
};

struct Addresses {
  char* out;
  const char *a, *b, *bias = nullptr;
};

// Copies a matrix to rows of T that start `to_stride` apart. It may write up to the end of a row's last vector.
template <typename T>
using Pack = void (*)(T* to, Index to_stride, const char* from, const Matrix& matrix, Index rows, Index columns);

template <typename T>
Pack<T> row_packer(DType dtype);

// out = alpha * sums + beta * bias, as the problem has them. The bias has the dtype of `out`.
template <typename T>
using Finish = void (*)(const Problem&, char* out, const char* bias, const T* sums, Index sums_stride, Index rows,
                        Index columns);

template <typename T>
Finish<T> finisher(DType dtype);

// Walks through runs of memory in order, a few cache lines at a time.
struct Prefetcher {
  const char *next = nullptr, *end = nullptr;
  Index run = 0, stride = 0, lines = 0;

  Prefetcher() = default;
  // It covers `runs` of them in `turns` calls.
  Prefetcher(const char* first, Index run_bytes, Index run_stride, Index runs, Index turns)
      : next(first),
        end(first + run_bytes),
        run(run_bytes),
        stride(run_stride),
        lines(ceil_div(runs * ceil_div(run, kCacheLine), turns)) {}

  FASTEXEC_INLINE void advance() {
    const char* line = next;
    for (Index left = lines; left > 0; --left) {
      prefetch(line);
      if ((line += kCacheLine) >= end) line = (end += stride) - run;
    }
    next = line;
  }
};

// A few rows of a product, which are computed in registers, tile after tile: out = a @ b + addend.
template <typename T>
struct Sweep {
  T* out;
  const T *addend, *a;  // the addend may be null
  const char* b;
  Index columns, depth;
  Index out_stride, addend_row_stride, addend_column_stride, a_row_stride, a_depth_stride, b_stride;
  Prefetcher* prefetcher = nullptr;  // for tiles with lanes along the columns
  const char* ahead = nullptr;       // for the others, which prefetch here and move on by `ahead_step` with each step
  Index ahead_step = 0;
  Index spread = 0;  // if not 0, the columns of such a tile are this far apart, and there are this many tiles

  void add_to_out() {
    addend = out;
    addend_row_stride = out_stride;
    addend_column_stride = 1;
  }
};

// Which dimension of the product the lanes of a vector run along.
enum class Method {
  kOuter,  // the columns
  kDots,   // the depth, which is how a linear layer has its weight
  kQuads,  // four steps of the depth in each of several rows, so that fewer lanes are left to add up
};

// T is the type of the sums: float for matrices of float and of the 16-bit types, and double for double.
template <typename T>
class Product {
 public:
  Product() = default;
  // No size may be 0. `b_is_cold` tells that b will come from memory however small it is, as one of many does.
  explicit Product(Problem problem, bool b_is_cold = false);

  Index scratch_bytes() const { return scratch_bytes_; }

  // The extent may be smaller than the one that was planned for.
  void run(Addresses at, Extent extent, char* scratch) const {
    if (flipped_) {
      std::swap(at.a, at.b);
      std::swap(extent.rows, extent.columns);
    }
    if (!is_one_block_) return run_in_blocks(at, extent, scratch);
    Sweep<T> sweep = strides_;
    sweep.out = reinterpret_cast<T*>(at.out);
    sweep.addend = problem_.beta == 0 ? nullptr : reinterpret_cast<const T*>(at.bias);
    sweep.a = left(at.a, extent.rows, extent.depth, scratch);
    sweep.b = right(at.b, extent.depth, extent.columns, scratch);
    sweep.columns = extent.columns;
    sweep.depth = extent.depth;
    sweep_rows(sweep, extent.rows, 0);
  }

 private:
  using SweepRows = void (*)(const Sweep<T>&, Index rows);

  void plan_inner_blocks();
  void plan_outer_blocks(bool packs_b);
  void run_in_blocks(Addresses at, Extent extent, char* scratch) const;
  void run_block(Sweep<T> sweep, Extent block, const char* b, char* scratch) const;
  void run_in_streams(Sweep<T> sweep, Extent block, const char* b) const;

  const T* left(const char* a, Index rows, Index depth, char* scratch) const {
    if (!pack_a_) return reinterpret_cast<const T*>(a);
    T* packed = reinterpret_cast<T*>(scratch);
    pack_a_(packed, strides_.a_row_stride, a, problem_.a, rows, depth);
    return packed;
  }

  const char* right(const char* b, Index depth, Index columns, char* scratch) const {
    if (!pack_b_) return b;
    T* packed = reinterpret_cast<T*>(scratch + b_offset_);
    if (method_ == Method::kOuter) {
      pack_b_(packed, strides_.b_stride, b, problem_.b, depth, columns);
    } else {
      pack_b_(packed, strides_.b_stride, b, problem_.b.transposed(), columns, depth);
    }
    return scratch + b_offset_;
  }

  // The last two sweeps share their rows evenly, since a low tile is a slow one.
  FASTEXEC_INLINE void sweep_rows(Sweep<T>& sweep, Index rows, Index ahead_per_sweep) const {
    for (Index groups = (rows + (1 << group_shift_) - 1) >> group_shift_;;) {
      const Index taken = groups >= 2 * tile_groups_ ? tile_groups_ : groups > tile_groups_ ? (groups + 1) / 2 : groups;
      sweeps_[taken - 1](sweep, rows);
      if ((groups -= taken) == 0) return;
      const Index done = taken << group_shift_;
      rows -= done;
      sweep.out += done * sweep.out_stride;
      if (sweep.addend) sweep.addend += done * sweep.addend_row_stride;
      sweep.a += done * sweep.a_row_stride;
      sweep.ahead += ahead_per_sweep;
    }
  }

  Problem problem_;  // after flipping
  Method method_;
  bool flipped_, is_one_block_, prefetches_, streams_;
  int group_shift_;  // a vector of a holds 2 to the power of this many rows
  Index tile_groups_;
  const SweepRows* sweeps_;
  Pack<T> pack_a_, pack_b_;  // null for what is read where it lies
  Finish<T> finish_;         // null if the tiles write to `out`
  Sweep<T> strides_;
  // From the outside in: a panel of rows, a strip of columns whose sums are kept, a slab of the depth for which a is
  // packed, a block of columns for which b is packed, and a band of the depth that is summed in registers.
  Index panel_, strip_, slab_, block_, band_;
  Index b_offset_, sums_offset_, scratch_bytes_;
};

extern template class Product<float>;
extern template class Product<double>;

// Multiply-adds. Below eight rows or columns, reading the other operand sets the time.
inline Index effort_of(Extent extent) {
  const auto [fewer, more] = std::minmax(extent.rows, extent.columns);
  return more * std::max<Index>(fewer, 8) * extent.depth;
}

// Each thread gets a few microseconds of arithmetic, several times what it costs to start and join it.
inline Team team_for(const Request& request, Index effort) {
  return Team(request, effort >= 200'000 * std::min(request.threads, 4));
}

// What ATen's libraries make of large work in this dtype, on this processor.
enum class Rival { kSlow, kLevel, kFaster };
Rival rival_for(DType dtype);

}  // namespace fastexec::products
