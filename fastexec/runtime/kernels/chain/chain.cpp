// The chain kernel: runs elementwise steps on operands of equal sizes, one tile at a time.
//
// An operand that is contiguous within a tile is used where it is. The others, and all of them in a tile that ends in
// the middle of a vector, are staged: gathered into a register before the steps, or scattered from one afterwards.

#include <atomic>
#include <utility>

#include "chain/tiling.h"

namespace fastexec::chain {
namespace {

constexpr Index kEagerGrain = 32768;  // ATen uses threads beyond this many elements

struct NoElements : Kernel {
  bool run(char* const*, char*) const noexcept override { return true; }
};

// All that can be decided is, for this is most chains, and they take tens of nanoseconds.
class OneTile : public Kernel {
 public:
  OneTile(Program&& program, const Tiling& tiling, int operand_count)
      : operand_count_(operand_count),
        count_(tiling.numel),
        registers_offset_(tiling.registers_offset),
        program_(std::move(program)) {
    scratch_bytes = tiling.scratch_bytes;
    for (const Operand& each : tiling.operands) {
      if (each.contiguous && count_ % program_.unit == 0) continue;
      const bool is_row = each.uniform || each.contiguous;
      staged_.push_back({each.read ? each.gather : nullptr,
                         each.written ? each.scatter : nullptr,
                         {each.strides[0], each.strides[1]},
                         each.index,
                         int32_t(each.register_offset),
                         int32_t(is_row ? each.row_for(count_) : tiling.sizes[0]),
                         int32_t(is_row ? 1 : tiling.sizes[1])});
    }
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    char** const frame = program_.frame_in(scratch, registers_offset_);
    int index = 0;
    do {
      frame[kFirstOperandEntry + index] = data[index];
    } while (++index < operand_count_);
    if (!staged_.empty()) return run_staged(data, scratch, frame);
    return program_.run(frame, count_);
  }

 private:
  struct Staged {
    Move gather, scatter;
    Index strides[2];
    int32_t index, offset, width, rows;
  };

  __attribute__((noinline)) bool run_staged(char* const* data, char* scratch, char** frame) const {
    for (const Staged& each : staged_) {
      frame[kFirstOperandEntry + each.index] = scratch + each.offset;
      if (each.gather) each.gather(scratch + each.offset, data[each.index], each.strides, each.width, each.rows);
    }
    if (!program_.run(frame, count_)) return false;
    for (const Staged& each : staged_) {
      if (each.scatter) each.scatter(scratch + each.offset, data[each.index], each.strides, each.width, each.rows);
    }
    return true;
  }

  int32_t operand_count_, count_, registers_offset_;
  std::vector<Staged> staged_;
  Program program_;
};

class ManyTiles : public Kernel {
 public:
  ManyTiles(Program&& program, Tiling&& tiling, const Request& request)
      : program_(std::move(program)), tiling_(std::move(tiling)), team_(request, tiling_.numel > kEagerGrain) {
    scratch_bytes = tiling_.scratch_bytes * team_.parts;
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    std::atomic<bool> answered = true;
    team_.share(tiling_.tiles, [&](int part, Index begin, Index end) {
      if (!run_tiles(data, scratch + part * tiling_.scratch_bytes, begin, end)) answered = false;
    });
    return answered;
  }

 private:
  struct Tile {
    Index origin[kMostDimensions]{}, extents[kMostDimensions]{1, 1};
    Index count = 0, previous_count = 0;
  };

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

  FASTEXEC_INLINE bool run_tile(char* const* data, char* scratch, const Tile& tile) const {
    const auto address = [&](const Operand& each) {
      char* first = data[each.index];
      for (int dim = 0; dim < tiling_.rank; ++dim) first += tile.origin[dim] * each.strides[dim];
      return first;
    };
    const auto move = [&](Move how, const Operand& each) {
      char* const packed = scratch + each.register_offset;
      if (each.uniform || each.contiguous) {
        how(packed, address(each), each.strides, each.row_for(tile.count), 1);
      } else {
        move_planes(how, each, packed, address(each), tile.extents, tiling_.tile_rank - 1);
      }
    };
    char** const frame = program_.frame_in(scratch, tiling_.registers_offset);
    const bool is_whole = (tile.count & (program_.unit - 1)) == 0;
    bool scatters = false;
    for (const Operand& each : tiling_.operands) {
      if (each.contiguous && is_whole) {
        frame[kFirstOperandEntry + each.index] = address(each);
      } else {
        frame[kFirstOperandEntry + each.index] = scratch + each.register_offset;
        if (each.read && !(each.invariant && tile.count == tile.previous_count)) move(each.gather, each);
        scatters |= each.written;
      }
    }
    if (!program_.run(frame, tile.count)) return false;
    if (scatters) {
      for (const Operand& each : tiling_.operands) {
        if (each.written && !(each.contiguous && is_whole)) move(each.scatter, each);
      }
    }
    return true;
  }

  __attribute__((noinline)) bool run_tiles(char* const* data, char* scratch, Index begin, Index end) const {
    const Index *const sizes = tiling_.sizes, *const steps = tiling_.tile;
    Tile tile;
    for (Index dim = 0, rest = begin; rest > 0; ++dim) {
      const Index tiles = ceil_div(sizes[dim], steps[dim]);
      tile.origin[dim] = rest % tiles * steps[dim];
      rest /= tiles;
    }
    while (begin < end) {
      tile.previous_count = std::exchange(tile.count, 1);
      for (int dim = 0; dim < tiling_.tile_rank; ++dim) {
        tile.count *= tile.extents[dim] = std::min(steps[dim], sizes[dim] - tile.origin[dim]);
      }
      const bool splits = tiling_.is_better_split(tile.count, program_.unit);
      if (splits) tile.count = tile.extents[0] = tile.count & -program_.unit;
      if (!run_tile(data, scratch, tile)) return false;
      tile.origin[0] += tile.extents[0];
      if (splits) continue;  // with the rest of the row
      for (int dim = 0; dim + 1 < tiling_.rank && tile.origin[dim] >= sizes[dim]; ++dim) {
        tile.origin[dim] = 0;
        tile.origin[dim + 1] += steps[dim + 1];
      }
      ++begin;
    }
    return true;
  }

  Program program_;
  Tiling tiling_;
  Team team_;
};

std::unique_ptr<Kernel> prepare_chain(const Request& request) {
  if (request.operand_count == 0) return nullptr;
  const Layout& first = request.operands[0];
  for (const Layout* each = request.operands; each != request.operands + request.operand_count; ++each) {
    if (!std::equal(first.sizes, first.sizes + first.rank, each->sizes, each->sizes + each->rank)) return nullptr;
  }
  const Index numel = first.numel();
  Program program;
  if (!program.decode(request, numel) || !program.uses[0].written) return nullptr;
  if (numel == 0) return std::make_unique<NoElements>();
  Tiling tiling;
  if (!tiling.plan(request, program)) return nullptr;
  program.assemble(tiling.register_bytes);
  const Index work = numel * program.cost;
  std::unique_ptr<Kernel> kernel;
  if (tiling.tiles == 1 && tiling.rank <= 2 && !tiling.is_better_split(numel, program.unit)) {
    kernel = std::make_unique<OneTile>(std::move(program), tiling, request.operand_count);
  } else {
    kernel = std::make_unique<ManyTiles>(std::move(program), std::move(tiling), request);
  }
  kernel->work = work;
  return kernel;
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

const Registration kChain("chain", prepare_chain), kCount("count", prepare_count);

}  // namespace
}  // namespace fastexec::chain
