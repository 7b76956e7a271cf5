#include "product/vector_product.h"

#include "arch/quads.h"

namespace fastexec::products {
namespace {

// A larger matrix is not in L1, so reading it sets the time, which the general kernel is built for.
constexpr Index kMostBytes = 32 << 10;
// A multiply-add takes four cycles, and two can start in each.
constexpr Index kSumsInFlight = 8;

// out[j] is bias[j] plus the sum over k of vector[k] * matrix[k, j].
struct Shape {
  Index length, depth;                               // the counts of j and of k
  Index vector_stride, depth_stride, length_stride;  // in elements
  int vector_operand, matrix_operand;
  bool has_bias;
};

template <typename T>
struct Operands {
  T* out;
  const T *vector, *matrix, *bias;

  Operands(const Shape& shape, char* const* data)
      : out(reinterpret_cast<T*>(data[0])),
        vector(reinterpret_cast<const T*>(data[shape.vector_operand])),
        matrix(reinterpret_cast<const T*>(data[shape.matrix_operand])),
        bias(shape.has_bias ? reinterpret_cast<const T*>(data[3]) : nullptr) {}

  // Stores `count` results from `first` on.
  FASTEXEC_INLINE void put(Index first, Vec<T> sum, Index count) const {
    if (count >= kLanes<T>) return store(out + first, bias ? sum + load(bias + first) : sum);
    store(out + first, bias ? sum + load(bias + first, count) : sum, count);
  }
};

// For a matrix that is contiguous along the results. Of `Vectors` vectors of them, the last may be partial.
template <typename T, Index Vectors, bool Partial>
FASTEXEC_INLINE void add_up_rows(const Shape& shape, const Operands<T>& at, Index first) {
  constexpr Index ways = std::min<Index>(kSumsInFlight / Vectors, 4);
  const Index last_count = Partial ? shape.length - first - (Vectors - 1) * kLanes<T> : kLanes<T>;
  const Index depth_stride = shape.depth_stride, vector_stride = shape.vector_stride;
  const T *row = at.matrix + first, *factor = at.vector;
  Vec<T> sums[ways][Vectors] = {};
  const auto add_row = [&](Vec<T>(&to)[Vectors]) __attribute__((always_inline)) {
    const Vec<T> scale = splat(read<T>(factor));
    FASTEXEC_UNROLL for (Index j = 0; j < Vectors; ++j) {
      const T* from = row + j * kLanes<T>;
      to[j] = multiply_add(scale, Partial && j + 1 == Vectors ? load(from, last_count) : load(from), to[j]);
    }
    row += depth_stride, factor += vector_stride;
  };
  Index left = shape.depth;
  for (; left >= ways; left -= ways) {
    FASTEXEC_UNROLL for (Index way = 0; way < ways; ++way) add_row(sums[way]);
  }
  for (; left > 0; --left) add_row(sums[0]);
  FASTEXEC_UNROLL for (Index j = 0; j < Vectors; ++j) {
    Vec<T> total = sums[0][j] + sums[1][j];
    if constexpr (ways == 4) total += sums[2][j] + sums[3][j];
    at.put(first + j * kLanes<T>, total, j + 1 == Vectors ? last_count : kLanes<T>);
  }
}

// `LastVectors` and `Partial` describe the results that are left after all blocks of four vectors.
template <typename T, Index LastVectors, bool Partial>
struct ByRows final : Kernel {
  Shape shape;

  explicit ByRows(const Shape& given) : shape(given) {}

  bool run(char* const* data, char*) const noexcept override {
    const Operands<T> at(shape, data);
    Index first = 0;
    for (; shape.length - first > 4 * kLanes<T>; first += 4 * kLanes<T>) add_up_rows<T, 4, false>(shape, at, first);
    add_up_rows<T, LastVectors, Partial>(shape, at, first);
    return true;
  }
};

// Lane j of the result is the sum of the lanes of sums[j].
template <typename T, Index Count>
FASTEXEC_INLINE Vec<T> sums_in_lanes(const Vec<T> (&sums)[Count]) {
  if constexpr (Count == 1) {
    return sums[0];
  } else {
    Vec<T> halved[Count / 2];
    FASTEXEC_UNROLL for (Index pair = 0; pair < Count / 2; ++pair) {
      const Vec<T> low = sums[2 * pair], high = sums[2 * pair + 1];
      halved[pair] = shuffle<[](int lane) { return 2 * lane; }>(low, high) +
                     shuffle<[](int lane) { return 2 * lane + 1; }>(low, high);
    }
    return sums_in_lanes<T>(halved);
  }
}

// For a matrix and a vector that are contiguous along the depth. There are at least as many results as lanes.
template <typename T>
struct ByDots final : Kernel {
  Shape shape;

  explicit ByDots(const Shape& given) : shape(given) {}

  bool run(char* const* data, char*) const noexcept override {
    constexpr Index lanes = kLanes<T>;
    const Operands<T> at(shape, data);
    const Index length = shape.length, stride = shape.length_stride, rest = shape.depth % lanes;
    const Index whole = shape.depth - rest;
    for (Index next = 0; next < length; next += lanes) {
      const Index first = std::min(next, length - lanes);  // the last block makes some results again
      Vec<T> sums[lanes] = {};
      const auto add = [&](Index k, auto take) __attribute__((always_inline)) {
        const Vec<T> factors = take(at.vector + k);
        const T* row = at.matrix + first * stride + k;
        FASTEXEC_UNROLL for (Vec<T>& sum : sums) sum = multiply_add(factors, take(row), sum), row += stride;
      };
      for (Index k = 0; k < whole; k += lanes) add(k, [](const T* from) { return load(from); });
      if (rest) add(whole, [rest](const T* from) { return load(from, rest); });
      const Index made_before = next - first;
      const Vec<T> results = sums_in_lanes<T>(sums);
      if (made_before && at.bias) {  // which may be `out` itself, and must not be added twice
        for (Index j = next; j < length; ++j) write(at.out + j, results[j - first] + read<T>(at.bias + j));
      } else {
        at.put(first, results, lanes);
      }
    }
    return true;
  }
};

template <typename T, Index LastVectors>
std::unique_ptr<Kernel> prepare_by_rows(const Shape& shape) {
  if constexpr (LastVectors > 1) {
    if ((ceil_div(shape.length, kLanes<T>) - 1) % 4 + 1 < LastVectors)
      return prepare_by_rows<T, LastVectors - 1>(shape);
  }
  if (shape.length % kLanes<T>) return std::make_unique<ByRows<T, LastVectors, true>>(shape);
  return std::make_unique<ByRows<T, LastVectors, false>>(shape);
}

template <typename T>
std::unique_ptr<Kernel> prepare_as(const Shape& shape) {
  if (shape.length == 1 || shape.length * shape.depth * Index{sizeof(T)} > kMostBytes) return nullptr;
  if (shape.length_stride == 1) return prepare_by_rows<T, 4>(shape);
  const bool suits_dots = shape.depth_stride == 1 && shape.vector_stride == 1 && shape.length >= kLanes<T>;
  return suits_dots ? std::make_unique<ByDots<T>>(shape) : nullptr;
}

}  // namespace

std::unique_ptr<Kernel> prepare_vector_product(const Problem& p) {
  const bool is_row = p.extent.rows == 1, has_bias = p.beta != 0;
  const auto along_results = [&](const Matrix& matrix) { return is_row ? matrix.column_stride : matrix.row_stride; };
  if ((!is_row && p.extent.columns != 1) || p.alpha != 1 || along_results(p.out) != 1) return nullptr;
  if (has_bias && (p.beta != 1 || along_results(p.bias) != 1)) return nullptr;
  const Matrix matrix = is_row ? p.b : p.a.transposed();
  const Shape shape{.length = is_row ? p.extent.columns : p.extent.rows,
                    .depth = p.extent.depth,
                    .vector_stride = is_row ? p.a.column_stride : p.b.row_stride,
                    .depth_stride = matrix.row_stride,
                    .length_stride = matrix.column_stride,
                    .vector_operand = is_row ? 1 : 2,
                    .matrix_operand = is_row ? 2 : 1,
                    .has_bias = has_bias};
  if (p.out.dtype == DType::kFloat32) return prepare_as<float>(shape);
  return p.out.dtype == DType::kFloat64 ? prepare_as<double>(shape) : nullptr;
}

}  // namespace fastexec::products
