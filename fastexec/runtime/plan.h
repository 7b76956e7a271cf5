// A program at one set of sizes: its kernels are chosen and prepared, and its buffers have their places.

#pragma once

#include <ATen/Parallel.h>
#include <pthread.h>

#include <atomic>
#include <map>
#include <set>

#include "program.h"

// Our kernels run on the threads of the OpenMP library that torch has loaded. `#pragma omp` would use the compiler's
// library instead, which for clang is a second one, with threads that compete with torch's. The libraries of GNU, LLVM
// and Intel all export these functions.
extern "C" {
void GOMP_parallel(void (*function)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_thread_num() noexcept;
int omp_get_num_threads() noexcept;
}

namespace fastexec {

constexpr Index kAlignment = 64;  // that of torch's allocator, on which the bits of MKL's results depend
// What does not fit in these is allocated when it is first written, and freed after its last use.
constexpr Index kLargestInWorkspace = 16 << 20, kLargestWorkspace = 32 << 20;

// A frame has a slot for each buffer with memory of its own. The first is for the workspace.
struct Place {
  int slot = 0;
  Index offset = 0;  // bytes
};

struct Span {
  Index begin = 0, end = 0;  // bytes

  bool is_empty() const { return begin == end; }
  void cover(Span other) {
    if (!other.is_empty()) *this = is_empty() ? other : Span{std::min(begin, other.begin), std::max(end, other.end)};
  }
};

struct Step {
  enum Kind { kKernel, kAllocate, kFree, kSaveWindow, kSaveGenerators, kOther };
  Kind kind;
  int instruction;
  int first = 0, count = 0;  // a kernel's places, or a buffer, or a window
  const Kernel* kernel = nullptr;
};

struct Plan {
  struct Input {
    int slot;
    bool is_first, is_number, is_written;  // the first that lies in its buffer
    Index offset;                          // bytes into that
    Span used;
  };

  int threads;
  std::vector<Index> sizes;
  std::vector<std::unique_ptr<Kernel>> kernels;  // by signature
  std::vector<Place> buffers, operands;
  std::vector<bool> is_adopted;  // by buffer: its memory is that of a result of the dispatcher
  std::vector<Input> inputs;
  std::vector<std::pair<int, char*>> constants;  // by slot
  std::vector<Step> steps;
  int slots = 1, written_inputs = 0;
  Index workspace_bytes = 0, addresses_offset = 0, scratch_offset = 0, undo_offset = 0, work = 0;
  bool calls_aten = false;

  c10::DimVector look_up(const std::vector<SizeId>& ids) const {
    c10::DimVector found;
    for (const SizeId id : ids) found.push_back(sizes[id]);
    return found;
  }

  Index numel(const Window& window) const {
    Index count = 1;
    for (const SizeId id : window.sizes) count *= sizes[id];
    return count;
  }

  Index offset(const Window& window) const { return sizes[window.offset] * c10::elementSize(window.dtype); }

  Span span(const Window& window) const {
    Index last = 0, reach;
    for (size_t dim = 0; dim < window.sizes.size(); ++dim) {
      const Index size = sizes[window.sizes[dim]], stride = sizes[window.strides[dim]];
      if (size == 0) return {};
      TORCH_CHECK(size > 0 && stride >= 0 && !__builtin_mul_overflow(size - 1, stride, &reach) && reach < 1LL << 52,
                  "a window of a program has impossible sizes");
      last += reach;
    }
    TORCH_CHECK(sizes[window.offset] >= 0 && sizes[window.offset] < 1LL << 52, "a window lies outside its buffer");
    return {offset(window), offset(window) + (last + 1) * Index(c10::elementSize(window.dtype))};
  }

  // How many elements the dimensions from `first` on have, if these lie side by side in some order.
  std::optional<Index> dense_count(const Window& window, size_t first = 0) const {
    Index count = 1, extent = 1;
    for (size_t dim = first; dim < window.sizes.size(); ++dim) {
      count *= sizes[window.sizes[dim]];
      extent += (sizes[window.sizes[dim]] - 1) * sizes[window.strides[dim]];
    }
    return count == 0 || count == extent ? std::optional(count) : std::nullopt;
  }

  bool has_layout(const Window& window, const c10::TensorImpl* tensor) const {
    const auto actual_sizes = tensor->sizes(), actual_strides = tensor->strides();
    if (tensor->dtype() != window.dtype || actual_sizes.size() != window.sizes.size()) return false;
    for (size_t dim = 0; dim < actual_sizes.size(); ++dim) {
      if (actual_sizes[dim] != sizes[window.sizes[dim]]) return false;
      if (actual_strides[dim] != sizes[window.strides[dim]] && actual_sizes[dim] != 1 && tensor->numel()) return false;
    }
    return true;
  }
};

// OpenMP's threads do not exist in a forked child, which would wait for them for ever.
inline std::atomic<bool> has_lost_threads = false;

inline void in_parallel(int parts, void (*job)(const void*, int), const void* argument) {
  static const int registered = pthread_atfork(nullptr, nullptr, [] { has_lost_threads = true; });
  auto run_share = [=] {
    for (int part = omp_get_thread_num(); part < parts; part += omp_get_num_threads()) job(argument, part);
  };
  const int threads = registered == 0 && !has_lost_threads ? parts : 1;
  GOMP_parallel([](void* share) { (*static_cast<decltype(run_share)*>(share))(); }, &run_share, threads, 0);
}

// First fit, lowest address first, so that the workspace stays in the processor's caches.
class Arena {
 public:
  Index end = 0;

  // Returns kNone if it does not fit.
  Index take(Index bytes) {
    const auto gap =
        std::find_if(gaps_.begin(), gaps_.end(), [&](Span each) { return each.end - each.begin >= bytes; });
    if (gap == gaps_.end() || bytes > kLargestInWorkspace) return kNone;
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
  std::vector<Span> gaps_{{0, kLargestWorkspace}};
};

class Planner {
 public:
  Planner(const Program& program, std::vector<Index> sizes, int threads) : program_(program) {
    plan_.sizes = std::move(sizes);
    plan_.threads = threads;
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
    constexpr c10::ScalarType dtypes[] = {c10::kBool, c10::kLong, c10::kFloat, c10::kDouble, c10::kBFloat16,
                                          c10::kHalf, c10::kInt,  c10::kShort, c10::kChar,   c10::kByte};
    std::vector<Layout> layouts;
    for (const WindowId id : signature.operands) {
      const Window& window = program_.windows[id];
      const auto dtype = std::find(std::begin(dtypes), std::end(dtypes), window.dtype);
      if (dtype == std::end(dtypes) || window.sizes.size() > kMostDimensions) return nullptr;
      plan_.span(window);
      Layout& layout = layouts.emplace_back(Layout{DType(dtype - dtypes), int(window.sizes.size()), {}, {}});
      for (int dim = 0; dim < layout.rank; ++dim) {
        layout.sizes[dim] = plan_.sizes[window.sizes[dim]];
        layout.strides[dim] = plan_.sizes[window.strides[dim]];
      }
    }
    const auto ints = plan_.look_up(signature.ints);
    return signature.prepare({layouts.data(), int(layouts.size()), ints.data(), int(ints.size()),
                              signature.floats.data(), int(signature.floats.size()), plan_.threads, in_parallel});
  }

  // Also checks that each window lies in its buffer. For an input, each call does that.
  void place_inputs() {
    std::vector<Span> used(program_.inputs.size());
    for (const Window& window : program_.windows) {
      const Buffer& buffer = program_.buffers[window.buffer];
      const Span span = plan_.span(window);
      const Index limit = buffer.constant.defined() ? buffer.constant.numel() : nbytes(window.buffer);
      if (buffer.input != kNone) used[buffer.input].cover(span);
      TORCH_CHECK(span.end <= limit || (buffer.input != kNone && !window.is_number),
                  "a window lies outside its buffer");
    }
    for (size_t input = 0; input < program_.inputs.size(); ++input) {
      const Window& window = program_.windows[program_.inputs[input]];
      const Buffer& buffer = program_.buffers[window.buffer];
      const bool is_first = buffer.input == int(input);
      if (is_first) plan_.buffers[window.buffer] = {plan_.slots++, 0};
      state_[window.buffer] = kPlaced;
      TORCH_CHECK(!window.is_number || (used[buffer.input].end <= 8 && !buffer.is_written), "a number is misused");
      plan_.inputs.push_back({plan_.buffers[window.buffer].slot, is_first, window.is_number, buffer.is_written,
                              plan_.offset(window), used[buffer.input]});
      plan_.written_inputs += is_first && buffer.is_written;
    }
  }

  void place(int at, int id) {
    if (state_[id] != kUnplaced) return;
    state_[id] = kPlaced;
    const Buffer& buffer = program_.buffers[id];
    const bool is_own = buffer.is_output || buffer.constant.defined() || plan_.is_adopted[id];
    if (const Index offset = is_own ? kNone : arena_.take(aligned(nbytes(id))); offset != kNone) {
      plan_.buffers[id] = {0, offset};
      return;
    }
    plan_.buffers[id] = {plan_.slots++, 0};
    if (buffer.constant.defined()) {
      plan_.constants.emplace_back(plan_.buffers[id].slot, static_cast<char*>(buffer.constant.data_ptr()));
    } else if (!plan_.is_adopted[id]) {
      plan_.steps.push_back({Step::kAllocate, at, id});
    }
  }

  void release(int at, int id) {
    const Buffer& buffer = program_.buffers[id];
    if (buffer.last != at || buffer.is_output || buffer.constant.defined() || state_[id] == kFreed) return;
    state_[id] = kFreed;
    const Place place = plan_.buffers[id];
    if (place.slot == 0) {
      arena_.give_back({place.offset, place.offset + aligned(nbytes(id))});
    } else if (buffer.input == kNone || (!buffer.is_written && nbytes(id) > kLargestInWorkspace / 64)) {
      plan_.steps.push_back({Step::kFree, at, id});
    }
  }

  void plan_aten_call(const AtenCall& call) {
    plan_.calls_aten = true;
    plan_.work += 5000;
    for (const WindowId id : call.operands) plan_.work += 4 * plan_.numel(program_.windows[id]);
    for (const WindowId id : call.results) {
      if (id == kNone) continue;
      const Window& window = program_.windows[id];
      const Index bytes = plan_.numel(window) * c10::elementSize(window.dtype);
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
    undo_bytes_ += plan_.numel(window) * c10::elementSize(window.dtype);
  }

  void add(int at, const Instruction& instruction) {
    const auto* kernel_call = std::get_if<KernelCall>(&instruction.what);
    const Kernel* kernel = kernel_call ? plan_.kernels[kernel_call->signature].get() : nullptr;
    if (kernel_call && !kernel) {
      TORCH_CHECK(kernel_call->otherwise, "a kernel of fastexec has refused its operands");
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
    if (kernel) {
      const int count = kernel_call->operands.size();
      plan_.steps.push_back({Step::kKernel, at, int(plan_.operands.size()), count, kernel});
      for (const WindowId id : kernel_call->operands) {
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
