// Cuts the elements of a chain into tiles that stay in the L1 cache, and says how each operand lies in a tile.

#pragma once

#include <algorithm>

#include "chain/program.h"

namespace fastexec::chain {

constexpr Index kTileBytes = 20 << 10;  // for all operands and registers
constexpr Index kTileStep = kChainWidths[0] * kLanes<float>, kLargestTile = 2048;

struct Operand {
  int index;  // in the request
  Index element_bytes;
  bool read, written;
  bool contiguous = true, uniform = true;  // within a tile
  bool invariant = true;                   // the same in all tiles that have as many elements
  Index register_offset = 0;
  Move gather = nullptr, scatter = nullptr;
  Index strides[kMostDimensions]{};  // in bytes

  // How many elements one row has to have, if all of a tile are moved as one.
  Index row_for(Index count) const {
    return uniform && count * element_bytes > kUniformBytes ? kUniformBytes / element_bytes : count;
  }
};

// Dimensions count from the innermost.
struct Tiling {
  std::vector<Operand> operands;  // those that the steps use
  int rank = 0, tile_rank = 1;
  Index sizes[kMostDimensions], tile[kMostDimensions];
  Index numel = 0, tile_count = 0, tiles = 1;
  // Beyond this, the whole vectors of a row are too many to be staged for the sake of its last elements.
  Index split_beyond = 0;
  // One thread's scratch has the frame, the registers of the steps, and one for each operand.
  Index registers_offset = 0, register_bytes = 0, scratch_bytes = 0;

  // Returns false if the request makes no sense. It must have elements.
  bool plan(const Request& request, Program& program) {
    numel = request.operands[0].numel();
    operands.reserve(request.operand_count);
    for (int index = 0; index < request.operand_count; ++index) {
      const Use& use = program.uses[index];
      if (use.read || use.written)
        operands.push_back({index, size_of(request.operands[index].dtype), use.read, use.written});
    }
    find_dimensions(request);
    choose_tile(program);
    register_bytes = round_up(tile_count * program.widest, 64) + 64;
    registers_offset = round_up((kFirstOperandEntry + request.operand_count) * sizeof(char*), 64);
    scratch_bytes = registers_offset + program.registers * register_bytes;
    for (Operand& each : operands) {
      place(each);
      if (each.written && each.uniform && numel > 1) return false;
      program.uses[each.index].uniform = each.uniform;
    }
    return scratch_bytes <= INT32_MAX;
  }

  bool is_better_split(Index count, Index unit) const {
    return tile_rank == 1 && count & (unit - 1) && count > split_beyond;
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
    std::fill_n(sizes, kMostDimensions, 1);
    for (int at = 0; at < count; ++at) {
      const auto stride = [&](const Operand& each) {
        return request.operands[each.index].strides[order[at]] * each.element_bytes;
      };
      const auto continues = [&](const Operand& each) {
        return stride(each) == each.strides[rank - 1] * sizes[rank - 1];
      };
      if (rank == 0 || !std::ranges::all_of(operands, continues)) {
        for (Operand& each : operands) each.strides[rank] = stride(each);
        ++rank;
      }
      sizes[rank - 1] *= first.sizes[order[at]];
    }
    rank = std::max(rank, 1);
  }

  // If an operand is contiguous along another dimension than the first, that one becomes the second.
  bool pair_with_transposed() {
    for (const Operand& each : operands) {
      const int dim = std::find(each.strides, each.strides + rank, each.element_bytes) - each.strides;
      if (dim == 0 || dim == rank || each.strides[0] == 0) continue;
      std::swap(sizes[1], sizes[dim]);
      for (Operand& other : operands) std::swap(other.strides[1], other.strides[dim]);
      return true;
    }
    return false;
  }

  // Whether gathering several rows costs more than running the steps on each row by itself.
  bool has_long_rows(const Program& program) const {
    const auto is_broken = [&](const Operand& each) {
      return each.strides[1] != each.strides[0] * sizes[0] && (each.strides[1] != 0 || rank > 2);
    };
    const Index vectors = std::ranges::count_if(operands, is_broken) * sizes[0] / kLanes<float>;
    return vectors >= (3 * (program.length() + std::ssize(operands)) + 12) * (sizes[0] % program.unit ? 3 : 1);
  }

  void choose_tile(const Program& program) {
    const Index fitting = kTileBytes / ((program.registers + std::ssize(operands) + 1) * program.widest);
    Index room = std::clamp(fitting / kTileStep * kTileStep, 2 * kTileStep, kLargestTile), count = 1;
    const bool transposes = numel > room && pair_with_transposed();
    std::fill_n(tile, kMostDimensions, 1);
    for (int dim = 0; dim < rank && room > 1; ++dim) {
      Index extent = std::min(sizes[dim], dim == 0 && transposes ? std::max<Index>(32, room / sizes[1]) : room);
      // A tile that is cut short of its dimension should end with a vector.
      const Index whole = std::max(program.unit / (count & -count), Index{transposes ? 8 : 1});
      if (extent < sizes[dim] && extent > whole) extent -= extent % whole;
      count *= tile[dim] = extent;
      tile_rank = dim + 1;
      const bool ends = dim == 0 && transposes ? false : extent < sizes[dim] || (dim == 0 && has_long_rows(program));
      room = ends ? 1 : room / extent;
    }
    tile_count = count;
    for (int dim = 0; dim < rank; ++dim) tiles *= ceil_div(sizes[dim], tile[dim]);
    split_beyond = (12 + 2 * program.cost / std::ssize(operands)) * program.unit;
  }

  void place(Operand& each) {
    for (Index dim = 0, step = each.element_bytes; dim < rank; step *= tile[dim++]) {
      if (tile[dim] < sizes[dim]) each.invariant &= each.strides[dim] == 0 && dim >= tile_rank - 1;
      if (tile[dim] == 1) continue;
      each.contiguous &= each.strides[dim] == step && (dim == 0 || tile[dim - 1] == sizes[dim - 1]);
      each.uniform &= each.strides[dim] == 0;
    }
    each.contiguous &= !each.uniform;
    each.invariant &= !each.written;
    each.gather = find_gather(each.element_bytes, each.strides, numel);
    each.scatter = find_scatter(each.element_bytes, each.strides, numel);
    each.register_offset = scratch_bytes;
    scratch_bytes += each.uniform ? std::min(kUniformBytes, register_bytes) : register_bytes;
  }
};

}  // namespace fastexec::chain
