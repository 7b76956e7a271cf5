// The loop kernel: runs elementwise steps on operands of equal sizes, in tiles that stay in the L1 cache.
//
// An operand that is contiguous within a tile is used where it is. The others, and all of them in a tile that ends in
// the middle of a vector, are staged: gathered into a register before the steps, or scattered from one afterwards.

#include <algorithm>
#include <atomic>

#include "loop_program.h"

namespace fastexec::loop {
namespace {

constexpr Index kTileBytes = 20 << 10;  // for all operands and registers
constexpr Index kTileStep = kChainWidths[0] * kLanes<float>, kLargestTile = 2048;
constexpr Index kEagerGrain = 32768;  // ATen uses threads beyond this many elements

// Dimensions count from the innermost.
struct Operand {
  int index;  // in the request
  bool read, written;
  bool contiguous, uniform;  // within a tile
  Index element_bytes, uniform_count, register_offset;
  Move gather, scatter;
  Index strides[kMostDimensions];  // in bytes
};

class Loop : public Kernel {
 public:
  bool prepare(const Request& request) {
    const Layout& first = request.operands[0];
    numel_ = first.numel();
    if (!program_.decode(request, std::max<Index>(numel_, 1))) return false;
    operands_.reserve(request.operand_count);
    for (int index = 0; index < request.operand_count; ++index) {
      const Layout& layout = request.operands[index];
      if (layout.rank != first.rank || !std::equal(first.sizes, first.sizes + first.rank, layout.sizes)) return false;
      const Use& use = program_.uses[index];
      if (use.read || use.written)
        operands_.push_back({index, use.read, use.written, {}, {}, size_of(layout.dtype), {}, {}, {}, {}, {}});
    }
    if (!program_.uses[0].written) return false;
    if (numel_ == 0) return true;
    find_dimensions(request);
    choose_tile();
    work = numel_ * program_.cost;
    team_ = Team(request, numel_ > kEagerGrain);
    return place_operands(request.operand_count);
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    return is_one_tile_ ? run_tile<true>(data, scratch, nullptr, tile_, numel_) : run_tiles(data, scratch);
  }

 private:
  // Orders them as the first operand lies in memory, and joins those that all operands allow.
  void find_dimensions(const Request& request) {
    const Layout& first = request.operands[0];
    int order[kMostDimensions], count = 0;
    for (int dim = first.rank - 1; dim >= 0; --dim) {
      if (first.sizes[dim] == 1) continue;
      int at = count++;
      for (; at > 0 && first.strides[order[at - 1]] > first.strides[dim]; --at) order[at] = order[at - 1];
      order[at] = dim;
    }
    std::fill_n(sizes_, kMostDimensions, 1);
    for (int at = 0; at < count; ++at) {
      const auto stride = [&](const Operand& each) {
        return request.operands[each.index].strides[order[at]] * each.element_bytes;
      };
      const auto continues = [&](const Operand& each) {
        return stride(each) == each.strides[rank_ - 1] * sizes_[rank_ - 1];
      };
      if (rank_ == 0 || !std::ranges::all_of(operands_, continues)) {
        for (Operand& each : operands_) each.strides[rank_] = stride(each);
        ++rank_;
      }
      sizes_[rank_ - 1] *= first.sizes[order[at]];
    }
    rank_ = std::max(rank_, 1);
  }

  // If an operand is contiguous along another dimension than the first, that one becomes the second.
  bool pair_with_transposed() {
    for (const Operand& each : operands_) {
      const int dim = std::find(each.strides, each.strides + rank_, each.element_bytes) - each.strides;
      if (dim == 0 || dim == rank_ || each.strides[0] == 0) continue;
      std::swap(sizes_[1], sizes_[dim]);
      for (Operand& other : operands_) std::swap(other.strides[1], other.strides[dim]);
      return true;
    }
    return false;
  }

  // Whether gathering several rows costs more than running the steps on each row by itself.
  bool has_long_rows() const {
    const auto is_broken = [&](const Operand& each) { return each.strides[1] != each.strides[0] * sizes_[0]; };
    const Index vectors = std::ranges::count_if(operands_, is_broken) * sizes_[0] / kLanes<float>;
    return vectors >= (3 * (program_.length() + std::ssize(operands_)) + 12) * (sizes_[0] % program_.unit ? 3 : 1);
  }

  void choose_tile() {
    const Index fitting = kTileBytes / ((program_.registers + std::ssize(operands_) + 1) * program_.widest);
    Index room = std::clamp(fitting / kTileStep * kTileStep, 2 * kTileStep, kLargestTile), count = 1;
    const bool transposes = numel_ > room && pair_with_transposed();
    std::fill_n(tile_, kMostDimensions, 1);
    for (int dim = 0; dim < rank_ && room > 1; ++dim) {
      Index extent = std::min(sizes_[dim], dim == 0 && transposes ? std::max<Index>(32, room / sizes_[1]) : room);
      // A tile that is cut short of its dimension should end with a vector.
      const Index whole = std::max(program_.unit / (count & -count), Index{transposes ? 8 : 1});
      if (extent < sizes_[dim] && extent > whole) extent -= extent % whole;
      count *= tile_[dim] = extent;
      tile_rank_ = dim + 1;
      const bool ends = dim == 0 && transposes ? false : extent < sizes_[dim] || (dim == 0 && has_long_rows());
      room = ends ? 1 : room / extent;
    }
    tile_count_ = count;
    for (int dim = 0; dim < rank_; ++dim) tiles_ *= ceil_div(sizes_[dim], tile_[dim]);
    split_beyond_ = (12 + 2 * program_.cost / std::ssize(operands_)) * program_.unit;
    is_one_tile_ = tiles_ == 1 && !is_better_split(numel_);
  }

  bool place_operands(int operand_count) {
    const Index register_bytes = round_up(tile_count_ * program_.widest, 64) + 64;
    registers_offset_ = round_up((kFirstOperandEntry + operand_count) * sizeof(char*), 64);
    part_bytes_ = registers_offset_ + program_.registers * register_bytes;
    for (Operand& each : operands_) {
      each.contiguous = each.uniform = true;
      for (Index dim = 0, step = each.element_bytes; dim < tile_rank_; step *= tile_[dim++]) {
        if (tile_[dim] == 1) continue;
        each.contiguous &= each.strides[dim] == step && (dim == 0 || tile_[dim - 1] == sizes_[dim - 1]);
        each.uniform &= each.strides[dim] == 0;
      }
      if (each.written && each.uniform && numel_ > 1) return false;
      each.contiguous &= !each.uniform;
      program_.uses[each.index].uniform = each.uniform;
      const Index line[2] = {each.element_bytes, 0};
      each.gather = find_gather(each.element_bytes, each.strides);
      each.scatter = find_scatter(each.element_bytes, each.uniform ? line : each.strides);
      each.uniform_count = kUniformBytes / each.element_bytes;
      each.register_offset = part_bytes_;
      part_bytes_ += each.uniform ? std::min(kUniformBytes, register_bytes) : register_bytes;
    }
    program_.assemble(register_bytes);
    scratch_bytes = part_bytes_ * team_.parts;
    return part_bytes_ <= INT32_MAX;
  }

  // Whether the whole vectors of a tile are so many that they should not be staged for the sake of the rest.
  bool is_better_split(Index count) const {
    return tile_rank_ == 1 && count & (program_.unit - 1) && count > split_beyond_;
  }

  // Returns the end of what it has moved in the register.
  static char* move_planes(Move move, const Operand& operand, char* packed, char* strided, const Index* extents,
                           int dim) {
    if (dim < 2) {
      move(packed, strided, operand.strides, extents[0], extents[1]);
      return packed + extents[0] * extents[1] * operand.element_bytes;
    }
    for (Index at = 0; at < extents[dim]; ++at, strided += operand.strides[dim]) {
      packed = move_planes(move, operand, packed, strided, extents, dim - 1);
    }
    return packed;
  }

  template <bool IsOnly>
  FASTEXEC_INLINE bool run_tile(char* const* data, char* scratch, const Index* origin, const Index* extents,
                                Index count) const {
    const auto address = [&](const Operand& each) {
      char* first = data[each.index];
      for (int dim = 0; !IsOnly && dim < rank_; ++dim) first += origin[dim] * each.strides[dim];
      return first;
    };
    const auto move = [&](Move how, const Operand& each) {
      char* const packed = scratch + each.register_offset;
      if (each.uniform || each.contiguous) {
        how(packed, address(each), each.strides, each.uniform ? std::min(count, each.uniform_count) : count, 1);
      } else {
        move_planes(how, each, packed, address(each), extents, tile_rank_ - 1);
      }
    };
    char** const frame = reinterpret_cast<char**>(scratch);
    frame[kRegistersEntry] = scratch + registers_offset_;
    frame[kConstantsEntry] = program_.constants();
    const bool is_whole = (count & (program_.unit - 1)) == 0;
    bool scatters = false;
    for (const Operand& each : operands_) {
      if (each.contiguous && is_whole) {
        frame[kFirstOperandEntry + each.index] = address(each);
      } else {
        frame[kFirstOperandEntry + each.index] = scratch + each.register_offset;
        if (each.read) move(each.gather, each);
        scatters |= each.written;
      }
    }
    if (!program_.run(frame, count)) return false;
    if (scatters) {
      for (const Operand& each : operands_) {
        if (each.written && !(each.contiguous && is_whole)) move(each.scatter, each);
      }
    }
    return true;
  }

  __attribute__((noinline)) bool run_range(char* const* data, char* scratch, Index begin, Index end) const {
    Index origin[kMostDimensions]{}, extents[kMostDimensions]{1, 1};
    for (Index dim = 0, rest = begin; rest > 0; ++dim) {
      const Index tiles = ceil_div(sizes_[dim], tile_[dim]);
      origin[dim] = rest % tiles * tile_[dim];
      rest /= tiles;
    }
    while (begin < end) {
      Index count = 1;
      for (int dim = 0; dim < tile_rank_; ++dim)
        count *= extents[dim] = std::min(tile_[dim], sizes_[dim] - origin[dim]);
      const bool splits = is_better_split(count);
      if (splits) count = extents[0] = count & -program_.unit;
      if (!run_tile<false>(data, scratch, origin, extents, count)) return false;
      origin[0] += extents[0];
      if (splits) continue;  // with the rest of the row
      for (int dim = 0; dim + 1 < rank_ && origin[dim] >= sizes_[dim]; ++dim) {
        origin[dim] = 0;
        origin[dim + 1] += tile_[dim + 1];
      }
      ++begin;
    }
    return true;
  }

  __attribute__((noinline)) bool run_tiles(char* const* data, char* scratch) const {
    if (numel_ == 0) return true;
    std::atomic<bool> answered = true;
    team_.share(tiles_, [&](int part, Index begin, Index end) {
      if (!run_range(data, scratch + part * part_bytes_, begin, end)) answered = false;
    });
    return answered;
  }

  bool is_one_tile_ = false;
  int rank_ = 0, tile_rank_ = 1;
  Index numel_, tile_count_, tiles_ = 1, split_beyond_, registers_offset_, part_bytes_;
  std::vector<Operand> operands_;
  Program program_;
  Index sizes_[kMostDimensions], tile_[kMostDimensions];
  Team team_;
};

std::unique_ptr<Kernel> prepare_loop(const Request& request) {
  auto loop = std::make_unique<Loop>();
  return request.operand_count > 0 && loop->prepare(request) ? std::move(loop) : nullptr;
}

// Writes ints[0], ints[0] + ints[1], and so on, to a vector of int64.
struct Count : Kernel {
  Index length, stride, start, step;

  bool run(char* const* data, char*) const noexcept override {
    char* to = data[0];
    for (uint64_t left = length, value = start, by = step, skip = stride; left > 0; --left, value += by, to += skip)
      write(to, value);
    return true;
  }
};

std::unique_ptr<Kernel> prepare_count(const Request& request) {
  if (request.operand_count != 1 || request.int_count != 2) return nullptr;
  const Layout& out = request.operands[0];
  if (out.rank != 1 || out.dtype != DType::kInt64) return nullptr;
  auto kernel = std::make_unique<Count>();
  kernel->work = kernel->length = out.sizes[0];
  kernel->stride = out.strides[0] * sizeof(int64_t);
  kernel->start = request.ints[0];
  kernel->step = request.ints[1];
  return kernel;
}

const Registration kLoop("loop", prepare_loop), kCount("count", prepare_count);

}  // namespace
}  // namespace fastexec::loop
