// Vectors, strided views and loops whose shapes are known at compile time.

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cstring>

// Tiles stay in registers only if everything that touches them is inlined and unrolled.
#define FASTEXEC_INLINED __attribute__((always_inline))
#define FASTEXEC_INLINE static inline FASTEXEC_INLINED
#define FASTEXEC_UNROLL _Pragma("GCC unroll 16")
#define FASTEXEC_KEEP_LOOP _Pragma("GCC unroll 1")
// One copy serves every call with the same shape, which keeps builds short.
#define FASTEXEC_SHARED static __attribute__((noinline))

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#define FASTEXEC_X86 1
#else
#define FASTEXEC_X86 0
#endif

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

// Reads `count` floats that lie `Stride` apart. The other lanes are zero, unless `Stride` is.
template <Index Stride = 1>
FASTEXEC_INLINE Vec load(const float* source, Index count = kLanes) {
  if constexpr (Stride == 0) {
    return Vec(*source);
  } else if constexpr (Stride == 1) {
    return Vec::loadu(source, count);
  } else {
    float lanes[kLanes] = {};
    for (Index lane = 0; lane < count; ++lane) lanes[lane] = source[lane * Stride];
    return Vec::loadu(lanes);
  }
}

template <Index Stride = 1>
FASTEXEC_INLINE void store(float* target, Vec values, Index count = kLanes) {
  if constexpr (Stride == 1) {
    values.store(target, count);
  } else {
    float lanes[kLanes];
    values.store(lanes);
    for (Index lane = 0; lane < count; ++lane) target[lane * Stride] = lanes[lane];
  }
}

FASTEXEC_INLINE float sum_of_lanes(Vec values) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, values);
}

// Stores the sum of the lanes of each of the first `Count` vectors.
template <Index Count, Index Stride>
FASTEXEC_INLINE void store_sums(float* target, const Vec (&vectors)[4]) {
  for (Index i = 0; i < Count; ++i) target[i * Stride] = sum_of_lanes(vectors[i]);
}

}  // namespace fastexec
