// Takes the functions of norms.h, scans.h and softmax.h through their operands. One file compiles faster than four.

#include "lines/lines.h"

#include "common/nest.h"
#include "lines/norms.h"
#include "lines/scans.h"
#include "lines/softmax.h"

namespace fastexec::lines {
namespace {

constexpr Index kBlockBytes = 4096;  // of an operand, unless one line needs more
constexpr Index kLongestAcross = 20;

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
  void (*function)(const Line<T>&, const LineBlock&);
  LineBlock blank{};
  Nest<kMostLineOperands> nest;
  Operand operands[kMostLineOperands];
  int count = 0;
  Index part_bytes = 0, block_lines;
  Team team;

  bool prepare(const Request& request, const char* roles) {
    const Index left_out = request.int_count ? request.ints[0] : 0;
    const Layout* input = nullptr;
    for (int slot = 0; roles[slot]; ++slot) {
      if (roles[slot] < 'a' && left_out >> slot & 1) continue;
      if (count == request.operand_count) return false;
      if (roles[slot] == 'i' && !input) input = request.operands + count;
      operands[count++].slot = slot;
    }
    if (count != request.operand_count || input->rank == 0) return false;
    const int last = input->rank - 1;
    const Index length = line.length = input->sizes[last];
    line.parameter = request.float_count ? request.floats[0] : 0;
    for (int k = 0; k < count; ++k) {
      const Layout& layout = request.operands[k];
      Operand& operand = operands[k];
      const char role = roles[operand.slot] | 0x20;
      operand.length = role == 'i' || role == 'o' ? length : 1;
      operand.step = byte_stride(layout, last);
      operand.is_written = role != 'i' && role != 'r';
      operand.staging = role == 'p' ? Staging<T>::positions(layout.dtype) : Staging<T>(layout.dtype);
      if (!operand.staging) return false;
      if (layout.rank != input->rank || layout.sizes[last] != operand.length) return false;
      if (!std::equal(layout.sizes, layout.sizes + last, input->sizes)) return false;
    }
    for (int dim = last - 1; dim >= 0; --dim) {
      Nest<kMostLineOperands>::Offsets strides{};
      for (int k = 0; k < count; ++k) strides[k] = byte_stride(request.operands[k], dim);
      nest.add(input->sizes[dim], strides);
    }
    if (length == 0) return false;
    nest.follow(input - request.operands), nest.join();
    const Index lines = nest.axes[0].size;
    // Transposing costs as much for each operand as a line's own sums and divisions cost once.
    const bool is_short = length * count <= 2 * kLongestAcross && lines >= std::min<Index>(length + 2, kLanes<T>);
    line.is_across = is_short || (input->strides[last] != 1 && 2 * lines >= kLanes<T>);
    line.step = kLanes<T>, line.body = round_up(length, kLanes<T>) - kLanes<T>;
    line.tail = line.is_across ? kLanes<T> : length - line.body;
    const Index padded = line.is_across ? length : round_up(length, kLanes<T>), lanes = line.is_across ? kLanes<T> : 1;
    const Index fitting = std::max<Index>(kBlockBytes / (padded * sizeof(T)), line.is_across ? 64 / sizeof(T) : 1);
    block_lines = round_up(std::min(lines, fitting), lanes);
    for (int k = 0; k < count; ++k) {
      Operand& operand = operands[k];
      const bool is_contiguous = operand.length == 1 || operand.step == sizeof(T);
      operand.place = line.is_across || operand.staging.converts || !is_contiguous ? part_bytes : -1;
      if (operand.place >= 0) part_bytes += round_up(block_lines * (operand.length == 1 ? 1 : padded) * sizeof(T), 64);
      const Index step = nest.axes[0].strides[k], pitch = operand.length == 1 ? 1 : step ? padded : 0;
      blank.steps[operand.slot] = operand.place < 0 ? step : line.is_across ? kVectorBytes : pitch * sizeof(T);
    }
    work = 8 * nest.count * length;
    team = Team(request, nest.count > 1 && nest.count * length >= kWorkForThreads / 2);
    scratch_bytes = team.parts * part_bytes;
    return true;
  }

  void run_block(char* const* starts, Index lines, char* scratch) const {
    const auto& steps = nest.axes[0].strides;
    Line<T> shape = line;
    LineBlock block = blank;
    block.count = lines;
    if (line.is_across) {
      shape.step = round_up(lines, kLanes<T>), shape.body = (line.length - 1) * shape.step;
      block.count = shape.step / kLanes<T>;
    }
    const auto patch = [&](int k) {
      const Operand& each = operands[k];
      if (line.is_across) return Patch{each.length, each.step, lines, steps[k]};
      return each.length == 1 ? Patch{1, 0, lines, steps[k]}
                              : Patch{steps[k] ? lines : 1, steps[k], each.length, each.step};
    };
    for (int k = 0; k < count; ++k) {
      const Operand& each = operands[k];
      char* start = block.starts[each.slot] = each.place < 0 ? starts[k] : scratch + each.place;
      if (each.place >= 0 && !each.is_written) each.staging.fetch(reinterpret_cast<T*>(start), starts[k], patch(k));
    }
    function(shape, block);
    for (int k = 0; operands[k].is_written; ++k) {
      const Operand& each = operands[k];
      if (each.place >= 0) each.staging.put(starts[k], reinterpret_cast<T*>(scratch + each.place), patch(k));
    }
  }

  bool run(char* const* data, char* scratch) const noexcept override {
    if (nest.rank == 1 && team.parts == 1 && nest.count && (!part_bytes || nest.count <= block_lines)) {
      run_block(data, nest.count, scratch);
      return true;
    }
    team.share(nest.count, [&](int part, Index begin, Index end) {
      nest.runs(begin, end, [&](const auto& offsets, Index lines) {
        for (Index at = 0, most = part_bytes ? block_lines : lines; at < lines; at += most) {
          char* starts[kMostLineOperands];
          for (int k = 0; k < count; ++k) starts[k] = data[k] + offsets[k] + at * nest.axes[0].strides[k];
          run_block(starts, std::min(most, lines - at), scratch + part * part_bytes);
        }
      });
    });
    return true;
  }
};

}  // namespace

template <typename T>
std::unique_ptr<Kernel> prepare_lines(const Request& request, const char* roles,
                                      void (*function)(const Line<T>&, const LineBlock&)) {
  std::unique_ptr<Lines<T>> kernel(new Lines<T>);
  kernel->function = function;
  return kernel->prepare(request, roles) ? std::move(kernel) : nullptr;
}

const Registration kKernels[] = {
    {"softmax", prepare_floating_lines<Softmax>},
    {"log_softmax", prepare_floating_lines<LogSoftmax>},
    {"logsumexp", prepare_floating_lines<LogSumExp>},
    {"softmax_backward", prepare_floating_lines<SoftmaxBackward>},
    {"log_softmax_backward", prepare_floating_lines<LogSoftmaxBackward>},
    {"layer_norm", prepare_floating_lines<LayerNorm>},
    {"layer_norm_backward", prepare_floating_lines<LayerNormBackward>},
    {"var", prepare_lines<Spread<false>, double>},
    {"std", prepare_lines<Spread<true>, double>},
    {"cumsum", prepare_scan<Scan<false>>},
    {"cumprod", prepare_scan<Scan<true>>},
    {"argmax", prepare_extreme<Extreme<true>>},
    {"argmin", prepare_extreme<Extreme<false>>},
};

}  // namespace fastexec::lines
