// Chooses and prepares the kernels of a program, and gives its buffers their places.

#pragma once

#include <map>
#include <set>

#include "plan.h"

namespace fastexec {

// First fit, lowest address first, so that the workspace stays in the processor's caches.
class Arena {
 public:
  Index end = 0;

  Arena(Index largest_block, Index bytes) : largest_block_(largest_block), gaps_{{0, bytes}} {}

  // Returns kNone if it does not fit.
  Index take(Index bytes) {
    const auto gap =
        std::find_if(gaps_.begin(), gaps_.end(), [&](Span each) { return each.end - each.begin >= bytes; });
    if (gap == gaps_.end() || bytes > largest_block_) return kNone;
    const Index offset = std::exchange(gap->begin, gap->begin + bytes);
    if (gap->is_empty()) gaps_.erase(gap);
    end = std::max(end, offset + bytes);
    return offset;
  }

  void give_back(Span freed) {
    auto next = std::find_if(gaps_.begin(), gaps_.end(), [&](Span each) { return each.begin >= freed.end; });
    if (next != gaps_.end() && next->begin == freed.end) {
      freed.end = next->end;
      next = gaps_.erase(next);
    }
    if (next != gaps_.begin() && next[-1].end == freed.begin) {
      next[-1].end = freed.end;
    } else {
      gaps_.insert(next, freed);
    }
  }

 private:
  Index largest_block_;
  std::vector<Span> gaps_;
};

// What the runtime that is to run a plan provides.
struct Resources {
  int threads;
  Parallel parallel;
  // What does not fit in these is allocated when it is first written, and freed after its last use.
  Index largest_in_workspace, largest_workspace;
  // Whether torch's dispatcher is at hand, to take the sizes at which it is faster and to provide its results' memory.
  bool has_dispatcher;
  // May give a kernel, and list its operands, for an instruction that names none.
  std::unique_ptr<Kernel> (*prepare_other)(const Program&, const Plan&, const Instruction&,
                                           std::vector<WindowId>& operands) = nullptr;
};

// Makes the plan of a program at one set of sizes, and checks that each window lies in its buffer.
class Planner {
 public:
  Planner(const Program& program, std::vector<Index> sizes, const Resources& resources)
      : program_(program), resources_(resources), arena_(resources.largest_in_workspace, resources.largest_workspace) {
    plan_.sizes = std::move(sizes);
    plan_.threads = resources.threads;
    plan_.buffers.resize(program.buffers.size());
    plan_.is_adopted.resize(program.buffers.size());
    state_.resize(program.buffers.size(), kUnplaced);
  }

  Plan plan() && {
    for (const Signature& signature : program_.signatures) plan_.kernels.push_back(prepare(signature));
    place_inputs();
    const int count = program_.instructions.size();
    for (int at = 0; at < count; ++at) add(at, program_.instructions[at]);
    for (const WindowId output : program_.outputs) place(count, program_.windows[output].buffer);
    plan_.addresses_offset = arena_.end;
    plan_.scratch_offset = arena_.end + aligned(most_operands_ * sizeof(char*));
    plan_.undo_offset = plan_.scratch_offset + aligned(scratch_bytes_);
    plan_.workspace_bytes = plan_.undo_offset + undo_bytes_;
    return std::move(plan_);
  }

 private:
  enum State : char { kUnplaced, kPlaced, kFreed };

  static Index aligned(Index bytes) { return (std::max<Index>(bytes, 1) + kAlignment - 1) / kAlignment * kAlignment; }
  // These do nothing when a run passes them.
  static bool is_mark(const Instruction& instruction) {
    const auto& what = instruction.what;
    return std::holds_alternative<Bump>(what) || std::holds_alternative<Commit>(what) ||
           std::holds_alternative<Undo>(what);
  }
  Index nbytes(int buffer) const { return plan_.sizes[program_.buffers[buffer].nbytes]; }

  std::unique_ptr<Kernel> prepare(const Signature& signature) const {
    std::vector<Layout> layouts;
    for (const WindowId id : signature.operands) {
      const Window& window = program_.windows[id];
      if (!window.type.dtype || window.sizes.size() > kMostDimensions) return nullptr;
      plan_.span(window);
      Layout& layout = layouts.emplace_back(Layout{*window.type.dtype, int(window.sizes.size()), {}, {}});
      for (int dim = 0; dim < layout.rank; ++dim) {
        layout.sizes[dim] = plan_.sizes[window.sizes[dim]];
        layout.strides[dim] = plan_.sizes[window.strides[dim]];
      }
    }
    std::vector<Index> ints;
    ints.reserve(signature.ints.size());
    for (const SizeId id : signature.ints) ints.push_back(plan_.sizes[id]);
    return signature.prepare({layouts.data(), int(layouts.size()), ints.data(), int(ints.size()),
                              signature.floats.data(), int(signature.floats.size()), plan_.threads, resources_.parallel,
                              resources_.has_dispatcher});
  }

  // Also checks the windows. For those on an input, each call does that.
  void place_inputs() {
    std::vector<Span> used(program_.inputs.size());
    for (const Window& window : program_.windows) {
      const Buffer& buffer = program_.buffers[window.buffer];
      const Span span = plan_.span(window);
      const Index limit = buffer.constant ? Index(buffer.constant->size()) : nbytes(window.buffer);
      if (buffer.input != kNone) used[buffer.input].cover(span);
      require(span.end <= limit || (buffer.input != kNone && !window.is_number), "a window lies outside its buffer");
    }
    for (size_t input = 0; input < program_.inputs.size(); ++input) {
      const Window& window = program_.windows[program_.inputs[input]];
      const Buffer& buffer = program_.buffers[window.buffer];
      const bool is_first = buffer.input == int(input);
      if (is_first) plan_.buffers[window.buffer] = {plan_.slots++, 0};
      state_[window.buffer] = kPlaced;
      require(!window.is_number || (used[buffer.input].end <= 8 && !buffer.is_written), "a number is misused");
      plan_.inputs.push_back({plan_.buffers[window.buffer].slot, is_first, window.is_number, buffer.is_written,
                              plan_.offset(window), used[buffer.input]});
      plan_.written_inputs += is_first && buffer.is_written;
    }
  }

  void place(int at, int id) {
    if (state_[id] != kUnplaced) return;
    state_[id] = kPlaced;
    const Buffer& buffer = program_.buffers[id];
    const bool is_own = buffer.is_output || buffer.constant || buffer.meets_device || plan_.is_adopted[id];
    if (const Index offset = is_own ? kNone : arena_.take(aligned(nbytes(id))); offset != kNone) {
      plan_.buffers[id] = {0, offset};
      return;
    }
    plan_.buffers[id] = {plan_.slots++, 0};
    if (buffer.constant) {
      plan_.constants.emplace_back(plan_.buffers[id].slot, buffer.constant->data());
    } else if (!plan_.is_adopted[id]) {
      plan_.steps.push_back({Step::kAllocate, at, id});
    }
  }

  void release(int at, int id) {
    const Buffer& buffer = program_.buffers[id];
    if (buffer.last != at || buffer.is_output || buffer.constant || state_[id] == kFreed) return;
    state_[id] = kFreed;
    const Place place = plan_.buffers[id];
    if (place.slot == 0) {
      arena_.give_back({place.offset, place.offset + aligned(nbytes(id))});
    } else if (buffer.input == kNone || (!buffer.is_written && nbytes(id) > resources_.largest_in_workspace / 64)) {
      plan_.steps.push_back({Step::kFree, at, id});
    }
  }

  void plan_aten_call(const AtenCall& call) {
    plan_.calls_aten = true;
    plan_.work += 5000;
    for (const WindowId id : call.operands) plan_.work += 4 * plan_.numel(program_.windows[id]);
    for (const WindowId id : call.results) {
      if (id == kNone || !resources_.has_dispatcher) continue;
      const Window& window = program_.windows[id];
      const Index bytes = plan_.numel(window) * window.type.bytes;
      const Span span = plan_.span(window);
      const bool is_whole = bytes == nbytes(window.buffer) && span.begin == 0 && span.end == bytes;
      if (state_[window.buffer] == kUnplaced && (is_whole || program_.buffers[window.buffer].only_window == id)) {
        plan_.is_adopted[window.buffer] = true;
      }
      plan_.work += bytes;
    }
  }

  void save_for_undoing(int at, WindowId id) {
    const Window& window = program_.windows[id];
    const Buffer& buffer = program_.buffers[window.buffer];
    if (buffer.input == kNone || buffer.is_journalled || !saved_windows_.insert(id).second) return;
    const Span span = plan_.span(window);
    Span& saved = saved_spans_[window.buffer];
    if (span.is_empty() || (saved.begin <= span.begin && span.end <= saved.end)) return;
    if (plan_.dense_count(window) && span.end - span.begin > saved.end - saved.begin) saved = span;
    plan_.steps.push_back({Step::kSaveWindow, at, id});
    if (window.device.is_host()) undo_bytes_ += plan_.numel(window) * window.type.bytes;
  }

  void add(int at, const Instruction& instruction) {
    const auto* kernel_call = std::get_if<KernelCall>(&instruction.what);
    const Kernel* kernel = kernel_call ? plan_.kernels[kernel_call->signature].get() : nullptr;
    if (kernel_call && !kernel) {
      require(kernel_call->otherwise.has_value(), "a kernel of fastexec has refused its operands");
      plan_aten_call(*kernel_call->otherwise);
    } else if (const auto* call = std::get_if<AtenCall>(&instruction.what)) {
      plan_aten_call(*call);
    }
    if (at < program_.end_of_undoing) {
      for (const WindowId id : instruction.written) save_for_undoing(at, id);
      if (instruction.is_random && !std::exchange(saves_generators_, true)) {
        plan_.steps.push_back({Step::kSaveGenerators, at});
      }
    }
    for (const WindowId id : instruction.touched) place(at, program_.windows[id].buffer);
    std::vector<WindowId> operands = kernel ? kernel_call->operands : std::vector<WindowId>();
    if (!kernel_call && resources_.prepare_other) {
      std::unique_ptr<Kernel> other = resources_.prepare_other(program_, plan_, instruction, operands);
      if (other) kernel = plan_.kernels.emplace_back(std::move(other)).get();
    }
    if (kernel) {
      const int count = operands.size();
      plan_.steps.push_back({Step::kKernel, at, int(plan_.operands.size()), count, kernel});
      for (const WindowId id : operands) {
        const Place buffer = plan_.buffers[program_.windows[id].buffer];
        plan_.operands.push_back({buffer.slot, buffer.offset + plan_.offset(program_.windows[id])});
      }
      most_operands_ = std::max(most_operands_, count);
      plan_.work += kernel->work;
      scratch_bytes_ = std::max(scratch_bytes_, kernel->scratch_bytes);
    } else if (!is_mark(instruction)) {
      plan_.steps.push_back({Step::kOther, at});
    }
    for (const WindowId id : instruction.touched) release(at, program_.windows[id].buffer);
  }

  const Program& program_;
  const Resources resources_;
  Plan plan_;
  Arena arena_;
  std::vector<State> state_;  // by buffer
  std::set<WindowId> saved_windows_;
  std::map<int, Span> saved_spans_;  // by buffer, the longest that is saved without gaps
  Index scratch_bytes_ = 0, undo_bytes_ = 0;
  int most_operands_ = 0;
  bool saves_generators_ = false;
};

}  // namespace fastexec
