// Reads and writes of a table at indices. A "dense" tensor has one element for each that is read or written.
//
// The indices have the dense tensor's sizes, mostly by broadcasting. The ints are: whether negative indices count
// from the end; for each dense dimension, the dimension of the table that it walks, or -1; for each index, the
// dimension of the table that it addresses. All indices are checked before anything is written. A sole int64 index is
// used where it lies; others are first added up into offsets.

#include <vector>

#include "moves/moves.h"

namespace fastexec {
namespace {

constexpr Index kMostSingleElements = 1 << 14;  // ATen moves more of them faster, since it reads each index once

enum class Access { kRead, kWrite, kAdd };

struct IndexOperand {
  Nest<2> nest;  // the offsets' strides, then its own
  Index size, stride;
  bool is_wide;

  template <typename I>
  FASTEXEC_INLINE bool add_to(char* offsets, const char* indices, bool is_first, bool wraps) const {
    bool is_outside = false;
    const Index limit = size, step = stride, wrap = wraps ? size : 0, keep = is_first ? 0 : -1;
    nest.runs(0, nest.count, [&](const auto& starts, Index length) {
      auto* to = reinterpret_cast<uint64_t*>(offsets + starts[0]);
      const char* from = indices + starts[1];
      for (Index at = 0, skip = nest.axes[0].strides[1]; at < length; ++at, from += skip) {
        const Index given = read<I>(from);
        const uint64_t index = given + (given < 0 ? wrap : 0);
        is_outside |= index >= static_cast<uint64_t>(limit);
        to[at] = (to[at] & keep) + index * step;
      }
    });
    return !is_outside;
  }

  bool is_inside(const char* indices, Index wrap) const {
    // An index is outside if it is below the first, or the last is below it: either difference has the sign bit.
    Vec<uint64_t> signs{};
    uint64_t sign = 0;
    const auto outside = [first = uint64_t(-wrap), last = uint64_t(size - 1)](auto x) {
      return (x - first) | (last - x);
    };
    nest.runs(0, nest.count, [&](const auto& starts, Index length) {
      const char* from = indices + starts[1];
      const Index skip = nest.axes[0].strides[1];
      for (; skip == sizeof(Index) && length >= kLanes<Index>; length -= kLanes<Index>, from += kVectorBytes) {
        signs |= outside(read<Vec<uint64_t>>(from));
      }
      for (; length; --length, from += skip) sign |= outside(read<uint64_t>(from));
    });
    return !((sign | fold(signs, [](auto a, auto b) { return a | b; })) >> 63);
  }
};

struct Indexed : Kernel {
  std::vector<IndexOperand> indices;
  Nest<3> blocks;  // strides of the dense tensor, the table and the offsets
  Index bytes;     // of a block
  int first_index;
  bool wraps, is_direct, has_sole_block;

  bool prepare(const Request& request, const Layout& dense, const Layout& table, Access access) {
    const int count = request.int_count - 1 - dense.rank;
    first_index = request.operand_count - count;
    if (count < 1 || first_index < 2 || dense.dtype != table.dtype) return false;
    wraps = request.ints[0];
    const Index *walked = request.ints + 1, *addressed = walked + dense.rank;
    const Layout* given = request.operands + first_index;
    unsigned used = 0;
    const auto take = [&](Index dim) { return dim >= 0 && dim < table.rank && (used ^= 1 << dim) >> dim & 1; };
    indices.resize(count);
    for (int k = 0; k < count; ++k) {
      const bool is_wide = given[k].dtype == DType::kInt64;
      if (!take(addressed[k]) || !same_sizes(given[k], dense)) return false;
      if (!is_wide && given[k].dtype != DType::kInt32) return false;
      indices[k].size = table.sizes[addressed[k]], indices[k].stride = byte_stride(table, addressed[k]);
      indices[k].is_wide = is_wide;
    }
    is_direct = count == 1 && indices[0].is_wide;
    scratch_bytes = sizeof(Index);
    for (int dim = dense.rank - 1; dim >= 0; --dim) {
      const Index size = dense.sizes[dim], along = walked[dim];
      if (along >= 0 && (!take(along) || size > table.sizes[along])) return false;
      const bool varies = std::any_of(given, given + count, [&](const Layout& each) { return each.strides[dim]; });
      const Index offset_step = is_direct ? byte_stride(*given, dim) : scratch_bytes * varies;
      blocks.add(size, {byte_stride(dense, dim), along < 0 ? 0 : byte_stride(table, along), offset_step});
      if (!varies) continue;
      for (int k = 0; k < count; ++k) indices[k].nest.add(size, {scratch_bytes, byte_stride(given[k], dim)});
      scratch_bytes *= size;
    }
    if (is_direct) scratch_bytes = 0;
    work = blocks.count;
    if (work == 0 || table.numel() == 0) return false;
    for (IndexOperand& each : indices) each.nest.join();
    if (access == Access::kRead) blocks.follow(0);  // the order of writes matters where indices repeat
    blocks.join();
    bytes = size_of(table.dtype);
    if (blocks.axes[0].strides == Nest<3>::Offsets{bytes, bytes, 0}) bytes *= blocks.remove_innermost();
    has_sole_block = is_direct && blocks.count == 1;
    return !request.has_rival || blocks.count <= kMostSingleElements || bytes > 8;
  }

  // For `x[i]` with one number `i`: where that block starts in the table, in bytes. Negative if it is outside.
  Index place_of_sole_block(char* const* data) const {
    const Index given = read<Index>(data[first_index]), size = indices[0].size;
    const Index index = given < 0 && wraps ? given + size : given;
    return index >= 0 && index < size ? index * indices[0].stride : -1;
  }

  // Returns null if an index is outside the table.
  char* find_offsets(char* const* data, char* offsets) const {
    if (is_direct)
      return indices[0].is_inside(data[first_index], wraps * indices[0].size) ? data[first_index] : nullptr;
    for (size_t k = 0; k < indices.size(); ++k) {
      const IndexOperand& each = indices[k];
      const char* from = data[first_index + k];
      if (!(each.is_wide ? each.add_to<int64_t>(offsets, from, k == 0, wraps)
                         : each.add_to<int32_t>(offsets, from, k == 0, wraps))) {
        return nullptr;
      }
    }
    return offsets;
  }

  // Calls visit(block of the dense tensor, block of the table).
  template <typename Visit>
  FASTEXEC_INLINE void each_block(char* dense, char* table, char* offsets, Index begin, Index end, Visit visit) const {
    blocks.runs(begin, end, [&](const auto& starts, Index length) {
      const auto steps = blocks.axes[0].strides;
      const Index wrap = indices[0].size, scale = is_direct ? indices[0].stride : 1;
      char *block = dense + starts[0], *base = table + starts[1], *offset = offsets + starts[2];
      for (; length; --length, block += steps[0], base += steps[1], offset += steps[2]) {
        const Index index = read<Index>(offset);
        visit(block, base + (index + (index >> 63 & wrap)) * scale);
      }
    });
  }
};

// Operands: the dense result, the table, the indices.
struct Gather : Indexed {
  Team team;

  bool run(char* const* data, char* scratch) const noexcept override {
    if (!has_sole_block) return run_blocks(data, scratch);
    const Index place = place_of_sole_block(data);
    if (place >= 0) copy_bytes(data[0], data[1] + place, bytes);
    return place >= 0;
  }

  __attribute__((noinline)) bool run_blocks(char* const* data, char* scratch) const {
    char* offsets = find_offsets(data, scratch);
    if (!offsets) return false;
    team.share(blocks.count, [&](int, Index begin, Index end) {
      with_copier(bytes, [&](auto copy) { each_block(data[0], data[1], offsets, begin, end, copy); });
    });
    return true;
  }
};

std::unique_ptr<Kernel> prepare_gather(const Request& request) {
  std::unique_ptr<Gather> kernel(new Gather);
  if (request.operand_count < 3) return nullptr;
  if (!kernel->prepare(request, request.operands[0], request.operands[1], Access::kRead)) return nullptr;
  kernel->team = Team(request, kernel->work >= kWorkForThreads);
  return kernel;
}

// Operands: the table, the dense values, what the table holds at first (or else zeros), the indices.
struct Scatter : Indexed {
  Move initial;
  DType dtype;
  Access access;

  template <typename T>
  void add(char* const* data, char* offsets) const {
    each_block(data[1], data[0], offsets, 0, blocks.count, [bytes = bytes](char* from, char* to) {
      Index at = 0;
      for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
        write(to + at, read<Vec<T>>(to + at) + read<Vec<T>>(from + at));
      }
      for (; at < bytes; at += sizeof(T)) write<T>(to + at, read<T>(to + at) + read<T>(from + at));
    });
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    const bool writes_in_place = access == Access::kWrite && first_index > 2 && data[0] == data[2];
    if (!has_sole_block || !writes_in_place) return run_blocks(data, scratch);
    const Index place = place_of_sole_block(data);
    if (place >= 0) copy_bytes(data[0] + place, data[1], bytes);
    return place >= 0;
  }

  __attribute__((noinline)) bool run_blocks(char* const* data, char* scratch) const {
    char* offsets = find_offsets(data, scratch);
    if (!offsets) return false;
    if (first_index == 2) {
      std::memset(data[0], 0, initial.bytes);
    } else if (data[0] != data[2]) {
      initial.run(data[0], data[2]);
    }
    if (access == Access::kWrite) {
      with_copier(bytes, [&](auto copy) {
        each_block(data[1], data[0], offsets, 0, blocks.count, [=](char* from, char* to) { copy(to, from); });
      });
    } else if (dtype == DType::kInt64) {
      add<uint64_t>(data, offsets);
    } else {
      dtype == DType::kFloat32 ? add<float>(data, offsets) : add<double>(data, offsets);
    }
    return true;
  }
};

template <Access kAccess>
std::unique_ptr<Kernel> prepare_scatter(const Request& request) {
  std::unique_ptr<Scatter> kernel(new Scatter);
  if (request.operand_count < 3) return nullptr;
  const Layout& table = request.operands[0];
  if (!kernel->prepare(request, request.operands[1], table, kAccess)) return nullptr;
  if (request.has_rival && request.threads > 1 && kernel->work >= 4 * kWorkForThreads)
    return nullptr;  // ATen shares it out
  const bool starts_at_zero = kernel->first_index == 2;
  const Layout& initial = starts_at_zero ? table : request.operands[2];
  if (initial.dtype != table.dtype || !same_sizes(initial, table)) return nullptr;
  kernel->initial = Move(table, initial);
  kernel->dtype = table.dtype, kernel->access = kAccess;
  if (starts_at_zero && kernel->initial.blocks.count != 1) return nullptr;
  const bool can_add = table.dtype == DType::kFloat32 || size_of(table.dtype) == 8;
  return kAccess == Access::kWrite || can_add ? std::move(kernel) : nullptr;
}

const Registration kKernels[] = {
    {"gather", prepare_gather},
    {"scatter", prepare_scatter<Access::kWrite>},
    {"scatter_add", prepare_scatter<Access::kAdd>},
};

}  // namespace
}  // namespace fastexec
