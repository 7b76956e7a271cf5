// Factorizations and solves of small matrices, in double. Every operand is a batch of matrices with the same batch
// sizes; pivots are a row, and a number is 1x1. What is nearly singular or not finite is left to ATen.

#include <cmath>
#include <string_view>

#include "common/nest.h"
#include "common/staging.h"

namespace fastexec {
namespace {

constexpr Index kLargestOrder = 32, kMostRightSides = 256, kWidth = kLanes<double>;
constexpr int kMostOperands = 6;

struct Matrix {
  double* data;
  Index rows, columns, pitch;

  double* operator[](Index row) const { return data + row * pitch; }

  // Subtracts a multiple of another row, from the vector that has column `start` onward.
  void subtract(Index row, double factor, Index other, Index start = 0) const {
    double *to = (*this)[row], *from = (*this)[other];
    for (Index at = start / kWidth * kWidth, end = pitch; at < end; at += kWidth) {
      store(to + at, multiply_add(splat(-factor), load(from + at), load(to + at)));
    }
  }

  void swap(Index row, Index other) const { std::swap_ranges((*this)[row], (*this)[row + 1], (*this)[other]); }

  bool is_finite() const {
    Vec<double> zeros{};
    for (Index at = 0; at < rows * pitch; at += kWidth) zeros += load(data + at) * 0;
    return sum_of_lanes(zeros) == 0;
  }
};

struct Triangle {
  bool is_lower, is_transposed, has_unit_diagonal;  // it is the lower one after any transposition
};

void substitute(const Matrix& a, Triangle triangle, const Matrix& b) {
  const Index n = a.rows, row_step = triangle.is_transposed ? 1 : a.pitch, step = triangle.is_transposed ? a.pitch : 1;
  for (Index done = 0; done < n; ++done) {
    const Index row = triangle.is_lower ? done : n - 1 - done, first = triangle.is_lower ? 0 : row + 1;
    const double* factors = a.data + row * row_step;
    for (Index at = 0; at < b.pitch; at += kWidth) {
      Vec<double> rest = load(b[row] + at);
      for (Index k = first; k < first + done; ++k)
        rest = multiply_add(splat(-factors[k * step]), load(b[k] + at), rest);
      store(b[row] + at, triangle.has_unit_diagonal ? rest : rest / a[row][row]);
    }
  }
}

// With partial pivoting. Pivots count from 1, as LAPACK's do.
bool factor_lu(const Matrix& a, double* pivots, double tolerance) {
  const Index n = a.rows;
  double smallest[kLargestOrder] = {}, factors[kLargestOrder];
  for (Index row = 0; row < n; ++row) {
    for (Index k = 0; k < n; ++k) smallest[k] = std::max(smallest[k], std::abs(a[row][k]) * tolerance);
  }
  for (Index k = 0; k < n; ++k) {
    Index best = k;
    for (Index row = k + 1; row < n; ++row) best = std::abs(a[row][k]) > std::abs(a[best][k]) ? row : best;
    if (!(std::abs(a[best][k]) > smallest[k])) return false;
    pivots[k] = best + 1;
    if (best != k) a.swap(k, best);
    const double inverse = 1 / a[k][k];
    for (Index row = k + 1; row < n; ++row) factors[row] = a[row][k] * inverse;
    // The vector that has column k keeps what is left of it, and takes the factor.
    const Index start = k / kWidth * kWidth;
    const auto is_before = first_lanes<double>(k - start), is_done = first_lanes<double>(k - start + 1);
    for (Index row = k + 1; row < n; ++row) {
      const Vec<double> old = load(a[row] + start), factor = splat(factors[row]);
      store(a[row] + start, is_before ? old : is_done ? factor : multiply_add(-factor, load(a[k] + start), old));
      a.subtract(row, factors[row], k, start + kWidth);
    }
  }
  return a.is_finite();
}

bool solve_with_lu(const Matrix& lu, const double* pivots, bool is_transposed, const Matrix& b) {
  const Index n = lu.rows;
  if (!std::all_of(pivots, pivots + n, [n](double pivot) { return pivot >= 1 && pivot <= n; })) return false;
  for (Index k = 0; k < n && !is_transposed; ++k) b.swap(k, pivots[k] - 1);
  substitute(lu, {true, is_transposed, !is_transposed}, b);
  substitute(lu, {false, is_transposed, is_transposed}, b);
  for (Index k = n - 1; k >= 0 && is_transposed; --k) b.swap(k, pivots[k] - 1);
  return b.is_finite();
}

// A problem has the matrices of its operands, by their letters.
struct Problem {
  Matrix a, b, pivots, numbers[2];
  double tolerance;
  bool flags[2];
};

// With its flag, it is given the transpose.
bool solve(const Problem& p) {
  return factor_lu(p.a, p.pivots.data, p.tolerance) && solve_with_lu(p.a, p.pivots.data, p.flags[0], p.b);
}

bool lu_solve(const Problem& p) { return solve_with_lu(p.a, p.pivots.data, p.flags[0], p.b); }

bool invert(const Problem& p) {
  double pivots[kLargestOrder];
  for (Index k = 0; k < p.b.rows; ++k) p.b[k][k] = 1;
  return p.b.rows == p.b.columns && factor_lu(p.a, pivots, p.tolerance) && solve_with_lu(p.a, pivots, false, p.b);
}

// With its flag, it gives the sign and the logarithm.
bool determinant(const Problem& p) {
  if (!factor_lu(p.a, p.pivots.data, p.tolerance)) return false;
  double product = 1;
  for (Index k = 0; k < p.a.rows; ++k) {
    product *= p.pivots.data[k] == k + 1 ? p.a[k][k] : -p.a[k][k];
    if (!std::isnormal(product)) return false;
  }
  *p.numbers[0].data = p.flags[0] ? std::copysign(1, product) : product;
  if (p.flags[0]) *p.numbers[1].data = std::log(std::abs(product));
  return true;
}

// It reads and writes the upper triangle, whose rows are then contiguous.
bool cholesky(const Problem& p) {
  const Matrix& a = p.a;
  for (Index row = 0; row < a.rows; ++row) {
    const double smallest = a[row][row] * p.tolerance;
    for (Index k = 0; k < row; ++k) a.subtract(row, a[k][row], k, row);
    if (!(a[row][row] > smallest && smallest > 0)) return false;
    const double root = std::sqrt(a[row][row]);
    for (Index at = 0; at < a.pitch; at += kWidth) {
      store(a[row] + at, first_lanes<double>(row - at) ? 0 : load(a[row] + at) / root);
    }
  }
  return a.is_finite();
}

bool solve_triangular(const Problem& p) {
  substitute(p.a, {!p.flags[0], false, p.flags[1]}, p.b);
  return p.b.is_finite();
}

bool cholesky_solve(const Problem& p) {
  substitute(p.a, {true, p.flags[0], false}, p.b);
  substitute(p.a, {false, !p.flags[0], false}, p.b);
  return p.b.is_finite();
}

void fetch_integers(double* to, const char* from, const Patch& patch) {
  for (Index at = 0; at < patch.columns; ++at) to[at] = read<int32_t>(from + at * patch.column_stride);
}

void put_integers(char* to, const double* from, const Patch& patch) {
  for (Index at = 0; at < patch.columns; ++at) write<int32_t>(to + at * patch.column_stride, from[at]);
}

// Each operand has a letter: 'a' the square matrix, 'b' the right sides, 'p' pivots, 'n' and 'm' numbers, 'i' the
// status, which is zero. A capital is written. The ints are flags.
struct Solver : Kernel {
  struct Operand {
    Patch patch;
    Staging<double> staging;
    Index place;
    bool is_written;
  };
  static constexpr std::string_view kLetters = "abpnmi";

  Operand operands[kMostOperands];
  Nest<kMostOperands> batch;
  Problem shapes{};
  Index places[kLetters.size()], zeros_from = 0;
  bool (*function)(const Problem&);
  int count;

  bool prepare(const Request& request, std::string_view roles) {
    count = request.operand_count;
    if (count != std::ssize(roles)) return false;
    const Layout& square = request.operands[roles.find('a')];
    const int rank = square.rank;
    if (rank < 2) return false;
    const size_t sides = roles.find('B');
    const Index n = square.sizes[rank - 1], m = sides < roles.size() ? request.operands[sides].sizes[rank - 1] : 1;
    if (n < 1 || n > kLargestOrder || m < 1 || m > kMostRightSides) return false;
    const Index rows[] = {n, n, 1, 1, 1, 1}, columns[] = {n, m, n, 1, 1, 1};
    Matrix* matrices[] = {&shapes.a, &shapes.b, &shapes.pivots, shapes.numbers, shapes.numbers + 1};
    for (size_t letter = 0; letter < kLetters.size(); ++letter) {
      const Index pitch = round_up(columns[letter], kWidth);
      if (letter < std::size(matrices)) *matrices[letter] = {nullptr, rows[letter], columns[letter], pitch};
      places[letter] = scratch_bytes / sizeof(double);
      scratch_bytes += rows[letter] * pitch * sizeof(double);
    }
    for (int k = 0; k < count; ++k) {
      const Layout& layout = request.operands[k];
      const size_t letter = kLetters.find(roles[k] | 0x20);
      if (layout.rank != rank || !std::equal(square.sizes, square.sizes + rank - 2, layout.sizes)) return false;
      if (layout.sizes[rank - 2] != rows[letter] || layout.sizes[rank - 1] != columns[letter]) return false;
      Operand& operand = operands[k];
      operand = {{rows[letter], byte_stride(layout, rank - 2), columns[letter], byte_stride(layout, rank - 1)},
                 Staging<double>(layout.dtype),
                 places[letter],
                 roles[k] < 'a'};
      if (layout.dtype == DType::kInt32) operand.staging.fetch = fetch_integers, operand.staging.put = put_integers;
      if (!operand.staging) return false;
    }
    for (int dim = rank - 3; dim >= 0; --dim) {
      Nest<kMostOperands>::Offsets strides{};
      for (int k = 0; k < count; ++k) strides[k] = byte_stride(request.operands[k], dim);
      batch.add(square.sizes[dim], strides);
    }
    batch.join();
    zeros_from = places[roles.find('b') < roles.size() ? kLetters.find('i') : 1];
    shapes.tolerance = 4 * n * (square.dtype == DType::kFloat32 ? 0x1p-23 : 0x1p-52);
    for (int k = 0; k < 2 && k < request.int_count; ++k) shapes.flags[k] = request.ints[k];
    work = batch.count * n * n * (n + m);
    return true;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    double* memory = reinterpret_cast<double*>(scratch);
    Problem problem = shapes;
    Matrix* matrices[] = {&problem.a, &problem.b, &problem.pivots, problem.numbers, problem.numbers + 1};
    for (size_t letter = 0; letter < std::size(matrices); ++letter) matrices[letter]->data = memory + places[letter];
    bool is_solved = true;
    batch.runs(0, batch.count, [&](const auto& starts, Index length) {
      for (Index at = 0; at < length && is_solved; ++at) {
        const auto start = [&](int k) { return data[k] + starts[k] + at * batch.axes[0].strides[k]; };
        std::memset(memory + zeros_from, 0, scratch_bytes - zeros_from * sizeof(double));
        for (int k = 0; k < count; ++k) {
          if (!operands[k].is_written)
            operands[k].staging.fetch(memory + operands[k].place, start(k), operands[k].patch);
        }
        is_solved = function(problem);
        for (int k = 0; is_solved && operands[k].is_written; ++k) {
          operands[k].staging.put(start(k), memory + operands[k].place, operands[k].patch);
        }
      }
    });
    return is_solved;
  }
};

std::unique_ptr<Kernel> prepare(const Request& request, std::string_view roles, bool (*function)(const Problem&)) {
  std::unique_ptr<Solver> kernel(new Solver);
  kernel->function = function;
  return kernel->prepare(request, roles) ? std::move(kernel) : nullptr;
}

const Registration kKernels[] = {
    {"solve", [](const Request& request) { return prepare(request, "BAPIab", solve); }},
    {"lu_solve", [](const Request& request) { return prepare(request, "Bapb", lu_solve); }},
    {"inverse", [](const Request& request) { return prepare(request, "BIa", invert); }},
    {"det", [](const Request& request) { return prepare(request, "NAPa", determinant); }},
    {"slogdet", [](const Request& request) { return prepare(request, "NMAPa", determinant); }},
    {"cholesky", [](const Request& request) { return prepare(request, "AIa", cholesky); }},
    {"solve_triangular", [](const Request& request) { return prepare(request, "Bab", solve_triangular); }},
    {"cholesky_solve", [](const Request& request) { return prepare(request, "Bab", cholesky_solve); }},
};

}  // namespace
}  // namespace fastexec
