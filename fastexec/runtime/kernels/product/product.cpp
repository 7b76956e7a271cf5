// The kernel "product": out = alpha * a @ b + beta * bias, on batches of matrices.
// Its operands are out, a, b and, unless beta is 0, the bias, all of rank 3. Its floats are alpha and beta.

#include "product/product.h"

#include "arch/quads.h"
#include "product/vector_product.h"

namespace fastexec::products {
namespace {

struct Batch {
  Problem problem;
  Index count, out_step, a_step, b_step, bias_step;  // in bytes

  Addresses entry(char* const* data, Index index) const {
    const char* bias = problem.beta == 0 ? nullptr : data[3] + index * bias_step;
    return {data[0] + index * out_step, data[1] + index * a_step, data[2] + index * b_step, bias};
  }
};

template <typename T, Index Count>
FASTEXEC_INLINE Quad<T> load_few(const T* from, Index stride) {
  if (Count == 4 && stride == 1) return read<Quad<T>>(from);
  const auto lane = [&](Index index) { return index < Count ? read<T>(from + index * stride) : T{}; };
  return Quad<T>{lane(0), lane(1), lane(2), lane(3)};
}

// With a b of up to 4 x 4, which stays in registers.
template <typename T, Index Columns, Index Depth>
void multiply_tiny(const Batch& batch, char* const* data) {
  const Problem& p = batch.problem;
  const T alpha = p.alpha, beta = p.beta;
  for (Index index = 0; index < batch.count; ++index) {
    const Addresses at = batch.entry(data, index);
    const T *a = reinterpret_cast<const T*>(at.a), *b = reinterpret_cast<const T*>(at.b);
    const T* bias = reinterpret_cast<const T*>(at.bias);
    T* out = reinterpret_cast<T*>(at.out);
    Quad<T> right[Depth];
    FASTEXEC_UNROLL for (Index k = 0; k < Depth; ++k) {
      right[k] = load_few<T, Columns>(b + k * p.b.row_stride, p.b.column_stride);
    }
    const Index a_step = p.a.column_stride, a_stride = p.a.row_stride, out_stride = p.out.row_stride;
    for (Index row = 0, rows = p.extent.rows; row < rows; ++row, a += a_stride, out += out_stride) {
      Quad<T> sum{};
      FASTEXEC_UNROLL for (Index k = 0; k < Depth; ++k) sum += read<T>(a + k * a_step) * right[k];
      sum *= alpha;
      if (bias) sum += beta * load_few<T, Columns>(bias + row * p.bias.row_stride, p.bias.column_stride);
      if constexpr (Columns == 4) {
        write(out, sum);
      } else {
        FASTEXEC_UNROLL for (Index column = 0; column < Columns; ++column) write<T>(out + column, sum[column]);
      }
    }
  }
}

struct TinyProducts final : Kernel {
  Batch batch;
  void (*multiply)(const Batch&, char* const*);

  template <typename T, size_t... Shape>
  TinyProducts(const Batch& given, T, std::index_sequence<Shape...>) : batch(given) {
    static constexpr decltype(multiply) table[] = {multiply_tiny<T, Shape / 4 + 1, Shape % 4 + 1>...};
    multiply = table[(batch.problem.extent.columns - 1) * 4 + batch.problem.extent.depth - 1];
  }

  bool run(char* const* data, char*) const noexcept override {
    multiply(batch, data);
    return true;
  }
};

template <typename T>
struct Products final : Kernel {
  Batch batch;
  Team team;
  // Threads take whole entries if that is fair. Else each takes a piece of every entry, along its longer side.
  bool cuts_rows;
  Index pieces, piece;
  Product<T> product;

  Products(const Batch& given, Team threads)
      : batch(given), team(threads), product(plan_piece(), is_streamed(given.problem)) {
    scratch_bytes = team.parts * product.scratch_bytes();
  }

  // A thread's piece of a large b comes from memory too, however small it is.
  bool is_streamed(const Problem& whole) const {
    const Index bytes = whole.extent.columns * whole.extent.depth * size_of(whole.b.dtype);
    return team.parts > 1 && whole.extent.rows <= whole.extent.columns && bytes >= kStreamedBytes;
  }

  Problem plan_piece() {
    Problem part = batch.problem;
    cuts_rows = part.extent.rows > part.extent.columns;
    Index& length = cuts_rows ? part.extent.rows : part.extent.columns;
    pieces = 1;
    piece = length;
    if (team.parts > 1 && batch.count % team.parts != 0 && batch.count < 4 * team.parts) {
      piece = std::min(length, round_up(ceil_div(length, team.parts), 16));
      pieces = ceil_div(length, piece);
      length = piece;
    }
    return part;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    const Problem& p = batch.problem;
    if (team.parts == 1) {
      for (Index index = 0; index < batch.count; ++index) product.run(batch.entry(data, index), p.extent, scratch);
    } else {
      run_on_threads(data, scratch);
    }
    return true;
  }

  __attribute__((noinline)) void run_on_threads(char* const* data, char* scratch) const {
    const Problem& p = batch.problem;
    team.share(batch.count * pieces, [&](int part, Index begin, Index end) {
      for (Index task = begin; task < end; ++task) {
        const Index first = task / batch.count * piece, row = cuts_rows ? first : 0, column = first - row;
        Addresses at = batch.entry(data, task % batch.count);
        at.out += p.out.bytes_to(row, column);
        at.a += p.a.bytes_to(row, 0);
        at.b += p.b.bytes_to(0, column);
        if (at.bias) at.bias += p.bias.bytes_to(row, column);
        Extent extent = p.extent;
        Index& length = cuts_rows ? extent.rows : extent.columns;
        length = std::min(piece, length - first);
        product.run(at, extent, scratch + part * product.scratch_bytes());
      }
    });
  }
};

// A library call has a fixed cost, and it packs its operands, which a thin product cannot repay.
bool beats_aten(DType dtype, Extent extent, bool is_linear, Index threads) {
  const Index volume = extent.rows * extent.columns * extent.depth;
  if (volume <= 1 << 14) return true;
  const Rival rival = rival_for(dtype);
  const bool is_thin = std::min({extent.rows, extent.columns, extent.depth}) <= 64 ||
                       (kVectorBytes == 64 && is_linear && extent.rows <= 192);
  if (rival == Rival::kSlow && size_of(dtype) == 2) return true;
  // MKL can share out all three dimensions, and the kernel only one.
  if (threads > 1 && volume >= 1 << 24 && std::max(extent.rows, extent.columns) < threads * (is_thin ? 16 : 64))
    return false;
  // On AMD's processors MKL comes near the limit of AVX2 on the largest products, and stays far from that of AVX-512.
  const Index largest = rival == Rival::kLevel ? 1 << 21 : kVectorBytes < 64 ? 1 << 29 : volume;
  return rival != Rival::kFaster && (is_thin || volume <= largest);
}

std::unique_ptr<Kernel> prepare_product(const Request& request) {
  if (request.float_count != 2 || request.operand_count != (request.floats[1] == 0 ? 3 : 4)) return nullptr;
  const Layout &out = request.operands[0], &a = request.operands[1], &b = request.operands[2];
  const Layout& bias = request.operands[request.operand_count == 4 ? 3 : 0];
  const auto has = [&](const Layout& each, Index rows, Index columns) {
    return each.rank == 3 && each.dtype == out.dtype && each.sizes[0] == out.sizes[0] && each.sizes[1] == rows &&
           each.sizes[2] == columns;
  };
  if (out.rank != 3 || a.rank != 3) return nullptr;
  Index count = out.sizes[0], rows = out.sizes[1];
  const Index columns = out.sizes[2], depth = a.sizes[2], size = size_of(out.dtype);
  if (!has(a, rows, depth) || !has(b, depth, columns) || !has(bias, rows, columns)) return nullptr;
  if (count == 0 || rows == 0 || columns == 0 || depth == 0) return nullptr;

  // Entries that share their b, and whose rows follow each other, are one matrix.
  const auto continues = [&](const Layout& each) { return each.strides[0] == rows * each.strides[1]; };
  if (b.strides[0] == 0 && continues(out) && continues(a) && continues(bias)) rows *= std::exchange(count, 1);
  const Extent extent{rows, columns, depth};
  const bool is_linear = out.dtype == DType::kFloat32 && a.strides[2] == 1 && b.strides[1] == 1;
  if (request.has_rival && !beats_aten(out.dtype, extent, is_linear, ceil_div(request.threads, count))) return nullptr;
  const Problem problem{extent,          matrix_of(out),    matrix_of(a),     matrix_of(b),
                        matrix_of(bias), request.floats[0], request.floats[1]};
  const Batch batch{
      problem, count, out.strides[0] * size, a.strides[0] * size, b.strides[0] * size, bias.strides[0] * size};
  const Team team = team_for(request, count * effort_of(extent));
  auto kernel = for_floating(out.dtype, [&]<typename S>(S) -> std::unique_ptr<Kernel> {
    if constexpr (!is_half<S>) {
      const bool suits = columns == 1 ? rows <= 32 : columns <= 4 && out.strides[2] == 1;
      if (suits && depth <= 4 && team.parts == 1) {
        return std::make_unique<TinyProducts>(batch, S{}, std::make_index_sequence<16>{});
      }
    }
    if (auto by_vector = count == 1 ? prepare_vector_product(problem) : nullptr) return by_vector;
    return std::make_unique<Products<Wide<S>>>(batch, team);
  });
  if (kernel) kernel->work = count * effort_of(extent) / 4;
  return kernel;
}

const Registration product("product", prepare_product);

}  // namespace
}  // namespace fastexec::products
