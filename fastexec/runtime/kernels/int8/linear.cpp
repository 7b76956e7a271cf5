// The kernel "int8_linear": out = (x @ weight.T) * row scales * column scales + bias, for a weight of int8.
//
// Its operands are out, x and the weight, which are matrices, and then the vectors of row scales, column scales and
// bias. Its one int has a bit for each of these three that is left out. x is float or int8.
//
// With four floats, each row of x is quantized first, symmetrically, and its step is its row scale. The floats are the
// number of steps up to a row's largest magnitude, the smallest step, and the lowest and the highest integer.
//
// It takes all sizes but 0, so it needs no other way to run. The method in this file reads the weight where it lies.

#include "int8/linear.h"

#include "arch/int8_dots.h"

namespace fastexec::int8 {
namespace {

// The weights of a block stay in L2 while the tiles of a panel's rows pass over them.
constexpr Index kPanelRows = 96, kBlockBytes = 64 << 10, kWidestBlock = 256;
// One tile reads each weight once, and then long streams matter more.
constexpr Index kStreamedBlock = 1536;

template <typename Way>
class Linear final : public Kernel, Operands {
  using Activation = typename Way::Activation;
  using Sum = typename Way::Sum;
  static constexpr Index kStep = kLanes<Activation>, kWidth = kLanes<float>;

  // One thread's scratch memory.
  struct Space {
    Activation* activations;
    Sum *sums, *excess;  // what each row's sums are too large by
    float *row, *row_scales, *column_scales, *bias;
    int8_t* weights;
    Extra *extras, **extras_by_row;
    Index bytes;
  };

 public:
  Linear(const Request& request, const Operands& operands) : Operands(operands) {
    const Index effort = products::effort_of({rows, columns, depth}) / 2;
    team_ = products::team_for(request, effort);
    padded_depth_ = round_up(depth, kStep);
    panels_ = ceil_div(rows, kPanelRows);
    block_ = std::min(kWidestBlock, round_up(ceil_div(kBlockBytes, depth), 16));
    if (rows <= kMostStreamedRows && padded_depth_ == depth) block_ = std::min(kStreamedBlock, round_up(columns, 16));
    pack_ = x.dtype == DType::kInt8 ? nullptr : products::row_packer<float>(x.dtype);
    part_bytes_ = space_at(nullptr).bytes;
    scratch_bytes = team_.parts * part_bytes_;
    work = effort / 4;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    // Threads take whole panels if there are many. Else each packs all rows, and takes some of the columns.
    const Index pieces = panels_ >= 4 * team_.parts ? 1 : team_.parts;
    const Index piece = round_up(ceil_div(columns, pieces), 16);
    team_.share(pieces * panels_, [&](int part, Index begin, Index end) {
      const Space space = space_at(scratch + part * part_bytes_);
      for (Index task = begin; task < end; ++task) {
        const Index panel = task % panels_, row = rows * panel / panels_, column = task / panels_ * piece;
        if (column >= columns) return;
        run_panel(data, space, row, rows * (panel + 1) / panels_ - row, column, std::min(column + piece, columns));
      }
    });
    return true;
  }

 private:
  Space space_at(char* scratch) const {
    Space space{};
    const auto take = [&]<typename T>(T*& place, Index count) {
      if (scratch) place = reinterpret_cast<T*>(scratch + space.bytes);
      space.bytes += round_up(count * sizeof(T), kCacheLine);
    };
    take(space.activations, std::min(rows, kPanelRows) * padded_depth_);
    take(space.sums, Way::kTallestTile * block_);
    take(space.excess, kPanelRows);
    take(space.row, padded_depth_);
    take(space.row_scales, kPanelRows);
    take(space.column_scales, block_);
    take(space.bias, block_);
    take(space.weights, padded_depth_ == depth ? 0 : block_ * padded_depth_);
    take(space.extras, Way::kSplits ? std::min(rows, kPanelRows) * padded_depth_ / kStep : 0);
    take(space.extras_by_row, kPanelRows + 1);
    return space;
  }

  // Calls visit(first row, height) for tiles of nearly equal heights, since a low tile is a slow one.
  static FASTEXEC_INLINE void each_tile(Index count, auto visit) {
    for (Index row = 0, left = ceil_div(count, Way::kTallestTile); left > 0; --left) {
      const Index height = ceil_div(count - row, left);
      visit(row, height);
      row += height;
    }
  }

  void run_panel(char* const* data, const Space& space, Index first_row, Index count, Index begin, Index end) const {
    row_scales.fetch(space.row_scales, data, first_row, count, 1);
    space.extras_by_row[0] = space.extras;
    each_tile(count, [&](Index row, Index height) {
      for (Index r = 0; r < height; ++r) {
        Activation* to = space.activations + row * padded_depth_ + r * kStep;
        pack_row(space, row + r, to, height * kStep, data[1] + x.bytes_to(first_row + row + r, 0));
      }
    });
    for (Index column = begin; column < end; column += block_) {
      const Index width = std::min(block_, end - column);
      const int8_t* weights = reinterpret_cast<const int8_t*>(data[2]) + column * weight_stride;
      Dots dots{space.sums, nullptr, weights, width, padded_depth_, block_, weight_stride};
      if (padded_depth_ != depth) {  // or the last vector would reach beyond the weight
        std::memset(space.weights, 0, width * padded_depth_);
        for (Index c = 0; c < width; ++c) {
          std::memcpy(space.weights + c * padded_depth_, weights + c * weight_stride, depth);
        }
        dots.weights = space.weights;
        dots.weight_stride = padded_depth_;
      }
      column_scales.fetch(space.column_scales, data, column, width, 1);
      bias.fetch(space.bias, data, column, width, -0.f);
      each_tile(count, [&](Index row, Index height) {
        dots.activations = space.activations + row * padded_depth_;
        dots.extras = space.extras_by_row + row;
        multiply<Way>(dots, height);
        const Results<Sum> results{space.sums,
                                   Way::kWeightOffset ? space.excess + row : nullptr,
                                   space.row_scales + row,
                                   space.column_scales,
                                   space.bias,
                                   block_,
                                   height,
                                   width};
        results.write_to(data[0] + out.bytes_to(first_row + row, column), out);
      });
    }
  }

  // Writes one row of x as vectors that are `stride` apart, with zeros after its end.
  void pack_row(const Space& space, Index row, Activation* to, Index stride, const char* from) const {
    float* const values = space.row;
    const Index padded = padded_depth_;
    fetch_row(values, padded, from, *this, pack_);
    if constexpr (std::is_same_v<Activation, float>) {
      for (Index k = 0; k < padded; k += kStep, to += stride) store(to, load(values + k));
    } else {
      const RowQuantizer quantize(values, padded, *this, space.row_scales[row]);
      Vec<Sum> total{};
      Activation* const first = to;
      for (Index k = 0; k < padded; k += kStep, to += stride) {
        FASTEXEC_UNROLL for (Index at = 0; at < kStep; at += kWidth) {
          const Vec<int32_t> whole = quantize(values + k + at);
          const auto halves = __builtin_convertvector(whole, Vec<int16_t, kVectorBytes / 2>);
          write(to + at, __builtin_convertvector(halves, Vec<Activation, kWidth * sizeof(Activation)>));
          if constexpr (Way::kWeightOffset != 0) total += (Vec<Sum>)whole;
        }
      }
      space.excess[row] = Way::kWeightOffset * sum_of_lanes(total);
      if constexpr (Way::kSplits) space.extras_by_row[row + 1] = split(first, stride, space.extras_by_row[row]);
    }
  }

  // Moves half of each vector of a packed row that may saturate to an extra step. Returns the end of those.
  Extra* split(Activation* packed, Index stride, Extra* extra) const {
    for (Index k = 0; k < padded_depth_; k += kStep, packed += stride) {
      const Vec<Activation> whole = load(packed);
      if (!Way::may_saturate(whole)) continue;
      const Vec<Activation> half = whole >> 1;
      store(packed, half);
      store(extra->activations, whole - half);
      (extra++)->k = k;
    }
    return extra;
  }

  Team team_;
  products::Pack<float> pack_;
  Index padded_depth_, panels_, block_, part_bytes_;
};

bool is_float_or_half(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

bool has_dense_rows(const Layout& matrix) { return matrix.sizes[1] == 1 || matrix.strides[1] == 1; }

std::optional<Operands> operands_of(const Request& request) {
  if (request.operand_count < 3 || request.int_count != 1) return {};
  const Layout &out = request.operands[0], &x = request.operands[1], &weight = request.operands[2];
  if (out.rank != 2 || x.rank != 2 || weight.rank != 2 || !out.numel() || !x.numel()) return {};
  if (x.sizes[0] != out.sizes[0] || weight.sizes[0] != out.sizes[1] || weight.sizes[1] != x.sizes[1]) return {};
  if (!is_float_or_half(out.dtype) || !has_dense_rows(out)) return {};
  if (weight.dtype != DType::kInt8 || !has_dense_rows(weight)) return {};
  if (x.dtype == DType::kInt8 ? !has_dense_rows(x) || request.float_count : !is_float_or_half(x.dtype)) return {};

  Operands found{};
  found.rows = out.sizes[0], found.columns = out.sizes[1], found.depth = x.sizes[1];
  found.weight_stride = weight.strides[0];
  found.out = {out.dtype, out.strides[0], 1}, found.x = products::matrix_of(x);
  int next = 3, bit = 0;
  for (Factors* factors : {&found.row_scales, &found.column_scales, &found.bias}) {
    const Index length = factors == &found.row_scales ? found.rows : found.columns;
    if (request.ints[0] >> bit++ & 1) continue;
    if (next == request.operand_count) return {};
    const Layout& given = request.operands[next];
    if (given.rank != 1 || given.sizes[0] != length || !is_float_or_half(given.dtype)) return {};
    *factors = {next++, {given.dtype, 0, given.strides[0]}, products::row_packer<float>(given.dtype)};
  }
  if (next != request.operand_count) return {};
  if (request.float_count == 0) return found;
  const double* floats = request.floats;
  if (request.float_count != 4 || found.row_scales.operand || !(floats[2] >= -128 && floats[3] <= 127)) return {};
  if (!(floats[2] <= 0 && floats[3] >= 0)) return {};  // the padding must stay 0
  found.quantizing = Quantizing{float(floats[0]), float(floats[1]), float(floats[2]), float(floats[3])};
  return found;
}

std::unique_ptr<Kernel> prepare_linear(const Request& request) {
  const std::optional<Operands> operands = operands_of(request);
  if (!operands) return nullptr;
  if (operands->x.dtype != DType::kInt8 && !operands->quantizing) {
    return std::make_unique<Linear<Floats>>(request, *operands);
  }
  if (auto kernel = packed_method(request, *operands)) return kernel;
#ifdef FASTEXEC_HAS_QUARTETS
  if (Quartets::is_available()) return std::make_unique<Linear<Quartets>>(request, *operands);
#endif
#ifdef FASTEXEC_NEON
  if (SignedQuartets::is_available()) return std::make_unique<Linear<SignedQuartets>>(request, *operands);
#endif
#ifdef FASTEXEC_HAS_PAIRS
  return std::make_unique<Linear<Pairs>>(request, *operands);
#else
  return std::make_unique<Linear<Words>>(request, *operands);
#endif
}

const Registration linear("int8_linear", prepare_linear);

}  // namespace
}  // namespace fastexec::int8
