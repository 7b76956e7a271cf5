// Vectors, strided views and loops whose shapes are known at compile time.

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cstring>
#include <functional>
#include <numeric>

// Tiles stay in registers only if everything that touches them is inlined and unrolled.
// Where vectors may be plain arrays, forcing that only makes the build slow.
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#define FASTEXEC_X86 1
#define FASTEXEC_INLINED __attribute__((always_inline))
#else
#define FASTEXEC_X86 0
#define FASTEXEC_INLINED
#endif
#define FASTEXEC_INLINE static inline FASTEXEC_INLINED
#define FASTEXEC_UNROLL _Pragma("GCC unroll 16")
#define FASTEXEC_KEEP_LOOP _Pragma("GCC unroll 1")
// One copy serves every call with the same shape, which keeps builds short.
#define FASTEXEC_SHARED static __attribute__((noinline))

namespace fastexec {

using Index = int64_t;
using Vec = at::vec::Vectorized<float>;

constexpr Index kLanes = Vec::size();
constexpr Index kRegisters = kLanes == 16 ? 32 : 16;
constexpr Index kCacheLine = 16;  // floats
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index count, Index step) { return (count + step - 1) / step; }
constexpr Index round_up(Index count, Index step) { return ceil_div(count, step) * step; }
constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }

// The size of tile that covers `extent` in the fewest and most even steps of at most `limit`.
constexpr Index even_tile(Index extent, Index limit) { return ceil_div(extent, ceil_div(extent, limit)); }

template <typename T, Index RowStride, Index ColumnStride>
struct Matrix {
  static constexpr Index row_stride = RowStride, column_stride = ColumnStride;
  T* data;

  T* at(Index row, Index column) const { return data + row * RowStride + column * ColumnStride; }
  Matrix from(Index row, Index column) const { return {at(row, column)}; }
  Matrix<T, ColumnStride, RowStride> transposed() const { return {data}; }
};

// Matrices under two more dimensions, such as batch and head.
template <typename T, Index OuterStride, Index InnerStride, Index RowStride, Index ColumnStride>
struct Matrices {
  static constexpr Index inner_stride = InnerStride;
  T* data;

  Matrix<T, RowStride, ColumnStride> operator()(Index outer, Index inner) const {
    return {data + outer * OuterStride + inner * InnerStride};
  }
};

// Stands for an optional operand that was not given.
struct Absent {
  Absent operator()(Index, Index) const { return {}; }
  Absent from(Index, Index) const { return {}; }
  Absent transposed() const { return {}; }
};

template <typename T>
constexpr bool is_present = !std::is_same_v<T, Absent>;

struct Range {
  Index begin, end;
};

// One of `count` equal parts of a job.
struct Share {
  Index index, count;

  Range of(Index extent, Index step = 1) const {
    const Index steps = ceil_div(extent, step);
    return {least(extent, steps * index / count * step), least(extent, steps * (index + 1) / count * step)};
  }
};

// Stands for a Share where there is only one, so that the bounds of loops stay constant.
struct Whole {
  Range of(Index extent, Index = 1) const { return {0, extent}; }
};

// OpenMP may grant fewer threads than were asked for, so shares follow the team's real size.
template <int Threads, typename Job>
FASTEXEC_INLINE void share_out(Job job) {
  if constexpr (Threads == 1) {
    job(Whole{});
  } else {
#pragma omp parallel num_threads(Threads)
    job(Share{omp_get_thread_num(), omp_get_num_threads()});
  }
}

// Calls job(task, part). A thread takes whole tasks if there are enough to keep the load even, or else a part of each.
template <Index Tasks, int Threads, typename Job>
FASTEXEC_INLINE void share_out_tasks(Job job) {
  share_out<Threads>([=](auto part) FASTEXEC_INLINED {
    constexpr bool whole_tasks = Tasks % Threads == 0 || Tasks >= 4 * Threads;
    const Range tasks = whole_tasks ? part.of(Tasks) : Range{0, Tasks};
    FASTEXEC_KEEP_LOOP
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      if constexpr (whole_tasks) job(task, Whole{});
      else job(task, part);
    }
  });
}

template <Index Value>
using Constant = std::integral_constant<Index, Value>;

// Calls visit(start, Constant<size>) on each tile in `range`, a Share of `Extent` in steps of `Tile`.
template <Index Extent, Index Tile, typename Visit>
FASTEXEC_INLINE void for_each_tile(Range range, Visit visit) {
  constexpr Index remainder = Extent % Tile, whole_tiles_end = Extent - remainder;
  if constexpr (Extent >= Tile) {
    const Index end = least(range.end, whole_tiles_end);
    FASTEXEC_KEEP_LOOP
    for (Index start = range.begin; start < end; start += Tile) visit(start, Constant<Tile>{});
  }
  if constexpr (remainder > 0) {
    if (range.begin < Extent && range.end == Extent) visit(whole_tiles_end, Constant<remainder>{});
  }
}

template <Index Extent, Index Tile, typename Visit>
FASTEXEC_INLINE void for_each_tile(Visit visit) {
  for_each_tile<Extent, Tile>(Range{0, Extent}, visit);
}

}  // namespace fastexec
