#include "lines.h"

#include "nest.h"

namespace fastexec {
namespace {

template <typename T>
void put_positions(char* to, const T* from, const Patch& patch) {
  const Index count = patch.rows * patch.columns;  // one of the two is 1
  for (Index at = 0; at < count; ++at) write(to + at * patch.column_stride, static_cast<int64_t>(from[at]));
}

template <typename T>
struct Lines : Kernel {
  struct Operand {
    int slot;            // among the function's operands
    Index length, step;  // of one line
    Index place;         // in scratch memory, or -1 if it is used where it lies
    bool is_written;
    Staging<T> staging;
  };

  Line<T> line;
  LineFunction<T> function;
  Nest<kMostLineOperands> nest;
  Operand operands[kMostLineOperands];
  int count = 0;
  Index part_bytes = 0;
  Team team;

  bool prepare(const Request& request, const char* roles, Index work_per_element) {
    const Index left_out = request.int_count ? request.ints[0] : 0;
    const Layout* input = nullptr;
    for (int slot = 0; roles[slot]; ++slot) {
      if (!(line.is_given[slot] = !(left_out >> slot & 1))) {
        if (roles[slot] >= 'a') return false;
        continue;
      }
      if (count == request.operand_count) return false;
      if (roles[slot] == 'i' && !input) input = request.operands + count;
      operands[count++].slot = slot;
    }
    if (count != request.operand_count || input->rank == 0) return false;
    const int last = input->rank - 1;
    line.length = input->sizes[last];
    line.parameter = request.float_count ? request.floats[0] : 0;
    for (int k = 0; k < count; ++k) {
      const Layout& layout = request.operands[k];
      Operand& operand = operands[k];
      const char role = roles[operand.slot] | 0x20;
      operand.length = role == 'i' || role == 'o' ? line.length : 1;
      operand.step = byte_stride(layout, last);
      operand.is_written = role != 'i' && role != 'r';
      operand.staging = Staging<T>(layout.dtype);
      if (role == 'p') operand.staging.put = put_positions<T>, operand.staging.converts = true;
      if (role == 'p' ? layout.dtype != DType::kInt64 : !operand.staging) return false;
      if (layout.rank != input->rank || layout.sizes[last] != operand.length) return false;
      if (!std::equal(layout.sizes, layout.sizes + last, input->sizes)) return false;
    }
    for (int dim = last - 1; dim >= 0; --dim) {
      Nest<kMostLineOperands>::Offsets strides{};
      for (int k = 0; k < count; ++k) strides[k] = byte_stride(request.operands[k], dim);
      nest.add(input->sizes[dim], strides);
    }
    if (line.length == 0) return false;
    nest.follow(input - request.operands), nest.join();
    const bool is_strided = input->strides[last] != 1;
    line.is_across = line.length < 8 ? nest.axes[0].size >= 4 : is_strided && 2 * nest.axes[0].size >= kLanes<T>;
    const Index lanes = line.is_across ? kLanes<T> : 1;
    line.body = round_up(line.length * lanes, kLanes<T>) - kLanes<T>;
    line.tail = line.length * lanes - line.body;
    for (int k = 0; k < count; ++k) {
      Operand& operand = operands[k];
      const bool is_contiguous = operand.length == 1 || operand.step == sizeof(T);
      operand.place = line.is_across || operand.staging.converts || !is_contiguous ? part_bytes : -1;
      if (operand.place >= 0) part_bytes += round_up(operand.length * lanes * sizeof(T), 64);
    }
    work = nest.count * line.length * work_per_element;
    team = Team(request, nest.count > 1 && nest.count * line.length >= kWorkForThreads / 2);
    scratch_bytes = team.parts * part_bytes;
    return true;
  }

  void run_in_place(char* const* data, const Index* offsets, Index lines) const {
    T* pointers[kMostLineOperands];
    for (Index at = 0; at < lines; ++at) {
      for (int k = 0; k < count; ++k) {
        pointers[operands[k].slot] = reinterpret_cast<T*>(data[k] + offsets[k] + at * nest.axes[0].strides[k]);
      }
      function(line, pointers);
    }
  }

  void run_staged(char* const* data, const Index* offsets, Index lines, char* scratch) const {
    const auto& steps = nest.axes[0].strides;
    T* pointers[kMostLineOperands];
    for (Index at = 0; at < lines; at += line.is_across ? kLanes<T> : 1) {
      const auto start = [&](int k) { return data[k] + offsets[k] + at * steps[k]; };
      const auto patch = [&](int k) {
        const Operand& each = operands[k];
        return line.is_across ? Patch{each.length, each.step, std::min(kLanes<T>, lines - at), steps[k]}
                              : Patch{1, 0, each.length, each.step};
      };
      for (int k = 0; k < count; ++k) {
        const Operand& each = operands[k];
        pointers[each.slot] = reinterpret_cast<T*>(each.place < 0 ? start(k) : scratch + each.place);
        const bool is_there = each.place < 0 || (at > 0 && steps[k] == 0);
        if (!each.is_written && !is_there) each.staging.fetch(pointers[each.slot], start(k), patch(k));
      }
      function(line, pointers);
      for (int k = 0; operands[k].is_written; ++k) {
        if (operands[k].place >= 0) operands[k].staging.put(start(k), pointers[operands[k].slot], patch(k));
      }
    }
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    team.share(nest.count, [&](int part, Index begin, Index end) {
      nest.runs(begin, end, [&](const auto& offsets, Index lines) {
        part_bytes ? run_staged(data, offsets.data(), lines, scratch + part * part_bytes)
                   : run_in_place(data, offsets.data(), lines);
      });
    });
    return true;
  }
};

}  // namespace

template <typename T>
std::unique_ptr<Kernel> prepare_lines(const Request& request, const char* roles, LineFunction<T> function, Index work) {
  std::unique_ptr<Lines<T>> kernel(new Lines<T>);
  kernel->function = function;
  return kernel->prepare(request, roles, work) ? std::move(kernel) : nullptr;
}

template std::unique_ptr<Kernel> prepare_lines(const Request&, const char*, LineFunction<float>, Index);
template std::unique_ptr<Kernel> prepare_lines(const Request&, const char*, LineFunction<double>, Index);
template std::unique_ptr<Kernel> prepare_lines(const Request&, const char*, LineFunction<int64_t>, Index);

}  // namespace fastexec
