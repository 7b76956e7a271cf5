// Reads and writes of a table at indices. A "dense" tensor has one element for each that is read or written.
//
// The indices have the dense tensor's sizes, mostly by broadcasting. The ints are: whether negative indices count
// from the end; for each dense dimension, the dimension of the table that it walks, or -1; for each index, the
// dimension of the table that it addresses. All indices become offsets, and are checked, before anything is written.

#include <vector>

#include "moves.h"

namespace fastexec {
namespace {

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
};

struct Indexed : Kernel {
  std::vector<IndexOperand> indices;
  Nest<3> blocks;  // strides of the dense tensor, the table and the offsets
  Index bytes;     // of a block
  int first_index;
  bool wraps;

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
    scratch_bytes = sizeof(Index);
    for (int dim = dense.rank - 1; dim >= 0; --dim) {
      const Index size = dense.sizes[dim], along = walked[dim];
      if (along >= 0 && (!take(along) || size > table.sizes[along])) return false;
      const bool varies = std::any_of(given, given + count, [&](const Layout& each) { return each.strides[dim]; });
      blocks.add(size, {byte_stride(dense, dim), along < 0 ? 0 : byte_stride(table, along), scratch_bytes * varies});
      if (!varies) continue;
      for (int k = 0; k < count; ++k) indices[k].nest.add(size, {scratch_bytes, byte_stride(given[k], dim)});
      scratch_bytes *= size;
    }
    work = blocks.count;
    if (work == 0 || table.numel() == 0) return false;
    for (IndexOperand& each : indices) each.nest.join();
    if (access == Access::kRead) blocks.follow(0);  // the order of writes matters where indices repeat
    blocks.join();
    bytes = size_of(table.dtype);
    if (blocks.axes[0].strides == Nest<3>::Offsets{bytes, bytes, 0}) bytes *= blocks.remove_innermost();
    return true;
  }

  bool find_offsets(char* const* data, char* offsets) const {
    for (size_t k = 0; k < indices.size(); ++k) {
      const IndexOperand& each = indices[k];
      const char* from = data[first_index + k];
      if (!(each.is_wide ? each.add_to<int64_t>(offsets, from, k == 0, wraps)
                         : each.add_to<int32_t>(offsets, from, k == 0, wraps))) {
        return false;
      }
    }
    return true;
  }

  // Calls visit(block of the dense tensor, block of the table).
  template <typename Visit>
  FASTEXEC_INLINE void each_block(char* dense, char* table, char* offsets, Index begin, Index end, Visit visit) const {
    blocks.runs(begin, end, [&](const auto& starts, Index length) {
      const auto steps = blocks.axes[0].strides;
      char *block = dense + starts[0], *base = table + starts[1], *offset = offsets + starts[2];
      for (; length; --length, block += steps[0], base += steps[1], offset += steps[2]) {
        visit(block, base + read<Index>(offset));
      }
    });
  }
};

// Operands: the dense result, the table, the indices.
struct Gather : Indexed {
  Team team;

  bool run(char* const* data, char* offsets) const noexcept override {
    if (!find_offsets(data, offsets)) return false;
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

  bool run(char* const* data, char* offsets) const noexcept override {
    if (!find_offsets(data, offsets)) return false;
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
  if (request.threads > 1 && kernel->work >= 4 * kWorkForThreads) return nullptr;  // ATen shares it out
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
