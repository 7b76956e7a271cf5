// Fits a variant to the sizes of a call: makes its plan, and checks that the plan stays within the memory that it has.

#pragma once

#include "contents.h"
#include "core/planner.h"
#include "packed_weights.h"

namespace fastexec {

using Tensors = std::span<const fastexec_tensor>;

// An error that is the caller's to mend, with its fastexec_status.
struct WrongCall : std::runtime_error {
  int status;

  WrongCall(int status, const std::string& message) : std::runtime_error(message), status(status) {}
};

struct Fitted {
  Plan plan;
  std::vector<Place> results;  // the slot of each output's buffer, and its offset in the memory for results
  Index result_bytes = 0;
  std::vector<const char*> packed;  // by step: the packed form of its kernel's weight, or null

  Index bytes() const { return plan.workspace_bytes + 2 * result_bytes; }
};

inline Index bytes_of(const fastexec_tensor& tensor) {
  Index bytes = size_of(DType(tensor.dtype));
  for (int dim = 0; dim < tensor.rank; ++dim) bytes *= tensor.sizes[dim];
  return bytes;
}

class Fitter {
 public:
  // `room` is how many bytes the tensors of a call may take, beside the packed weights. Earlier calls have taken
  // `held`.
  Fitter(const Variant& variant, Tensors inputs, Index room, Index held)
      : variant_(variant), program_(variant.program), inputs_(inputs), room_(room), held_(held) {}

  // Returns null if the variant is for other sizes.
  std::unique_ptr<Fitted> fit(int threads, Parallel parallel, PackedWeights& weights) const {
    auto sizes = sizes_of(program_, [&](const Expression& symbol) { return std::optional(read_symbol(symbol)); });
    if (!sizes) return nullptr;
    for (size_t at = 0; at < inputs_.size(); ++at) {
      const Window& window = program_.windows[program_.inputs[at]];
      const auto is_equal = [&](SizeId id, Index size) { return (*sizes)[id] == size; };
      if (!std::equal(window.sizes.begin(), window.sizes.end(), inputs_[at].sizes, is_equal)) return nullptr;
    }
    check_sizes(*sizes);
    auto fitted = std::make_unique<Fitted>();
    fitted->plan =
        Planner(program_, std::move(*sizes), {threads, parallel, room_, room_, /*has_dispatcher=*/false}).plan();
    check_kernels(fitted->plan);
    check_inputs_and_outputs(fitted->plan);
    place_results(*fitted);
    pack_weights(*fitted, weights);
    return fitted;
  }

 private:
  // Of the strides, paddings and such that a kernel is given. Kernels multiply several of them without checks.
  static constexpr Index kLargestSetting = 1 << 20;

  Index read_symbol(const Expression& symbol) const {
    const bool is_size = symbol.kind == Expression::kSize && symbol.first < std::ssize(inputs_);
    require(is_size && symbol.second < inputs_[symbol.first].rank, "a size of the program is not one of an input");
    return inputs_[symbol.first].sizes[symbol.second];
  }

  void require_room(bool fits) const {
    if (fits) return;
    throw WrongCall(FASTEXEC_WRONG_INPUT,
                    "these sizes need more than the " + std::to_string(room_) + " bytes that the memory limit leaves");
  }

  // Before any kernel sees them, so that nothing that is computed from them overflows.
  void check_sizes(const std::vector<Index>& sizes) const {
    for (const Buffer& buffer : program_.buffers) {
      require(sizes[buffer.nbytes] >= 0, "a buffer of the program has a negative size");
      require_room(buffer.input != kNone || sizes[buffer.nbytes] <= room_);
    }
    const Index most_elements = room_ + largest_tensor();
    for (const Window& window : program_.windows) {
      Index count = 1;
      for (size_t dim = 0; dim < window.sizes.size(); ++dim) {
        const Index size = sizes[window.sizes[dim]], stride = sizes[window.strides[dim]];
        require(size >= 0 && stride >= 0 && stride < 1LL << 48, "a window of the program has impossible sizes");
        require_room(!__builtin_mul_overflow(count, std::max<Index>(size, 1), &count));
      }
      require_room(count <= most_elements);
      require(sizes[window.offset] >= 0 && sizes[window.offset] < 1LL << 48, "a window lies outside its buffer");
    }
    for (size_t at = 0; at < program_.instructions.size(); ++at) {
      const auto* call = std::get_if<KernelCall>(&program_.instructions[at].what);
      const std::string& name = variant_.notes[at].kernel;
      if (!call || name == "chain" || name == "count") continue;  // whose ints are data
      for (const SizeId id : program_.signatures[call->signature].ints) {
        require(-kLargestSetting <= sizes[id] && sizes[id] <= kLargestSetting, "a setting of the kernel ", name,
                " is too large");
      }
    }
  }

  Index largest_tensor() const {
    Index largest = 0;
    for (const std::span<char> tensor : variant_.tensors) largest = std::max<Index>(largest, tensor.size());
    return largest;
  }

  void check_kernels(const Plan& plan) const {
    for (size_t at = 0; at < program_.instructions.size(); ++at) {
      const auto* call = std::get_if<KernelCall>(&program_.instructions[at].what);
      if (!call) continue;
      check_overlaps(plan, variant_.notes[at].kernel, *call, program_.instructions[at].written);
      if (const Kernel* kernel = plan.kernels[call->signature].get()) {
        require_room(kernel->scratch_bytes >= 0 && kernel->scratch_bytes <= room_);
      } else if (call->otherwise->entry == kNone) {
        throw WrongCall(FASTEXEC_WRONG_INPUT,
                        "the kernel " + variant_.notes[at].kernel +
                            " does not take these sizes. Export again with an example that has them");
      }
    }
  }

  // A kernel's operands lie apart, unless it works in place, which one that moves elements elsewhere cannot.
  void check_overlaps(const Plan& plan, std::string_view kernel, const KernelCall& call,
                      const std::vector<WindowId>& written) const {
    if (kernel == "chain") return;  // it may write some columns of a matrix while it reads others
    const bool moves = kernel == "cat" || kernel == "flip" || kernel == "gather" || kernel.starts_with("pad_") ||
                       kernel.starts_with("upsample_");
    for (const WindowId target : written) {
      require(!moves || has_distinct_elements(plan, program_.windows[target]),
              "the result of a kernel overlaps itself");
      // One that moves has its only result first.
      for (const WindowId operand : std::span(call.operands).subspan(moves && !call.operands.empty())) {
        if (program_.windows[target].buffer != program_.windows[operand].buffer) continue;
        const Span a = plan.span(program_.windows[target]), b = plan.span(program_.windows[operand]);
        const bool is_in_place = !moves && a.begin == b.begin && a.end == b.end;
        require(is_in_place || std::max(a.begin, b.begin) >= std::min(a.end, b.end),
                "the operands of a kernel overlap");
      }
    }
  }

  // Whether each dimension steps over all that have smaller strides.
  static bool has_distinct_elements(const Plan& plan, const Window& window) {
    std::vector<std::pair<Index, Index>> axes;  // a stride and a size
    for (size_t dim = 0; dim < window.sizes.size(); ++dim) {
      const Index size = plan.sizes[window.sizes[dim]];
      if (size == 0) return true;
      if (size > 1) axes.emplace_back(plan.sizes[window.strides[dim]], size);
    }
    std::sort(axes.begin(), axes.end());
    Index extent = 1;
    for (const auto& [stride, size] : axes) {
      if (stride < extent) return false;
      extent += (size - 1) * stride;
    }
    return true;
  }

  void check_inputs_and_outputs(const Plan& plan) const {
    for (size_t at = 0; at < program_.inputs.size(); ++at) {
      const bool is_argument = at < inputs_.size();
      const Index bytes = is_argument ? bytes_of(inputs_[at]) : variant_.tensors[at - inputs_.size()].size();
      require(plan.inputs[at].used.end <= bytes, "a window lies outside its tensor");
      require(!is_argument || is_contiguous(plan, program_.inputs[at]), "an input of the program is not contiguous");
    }
    for (const WindowId id : program_.outputs)
      require(is_contiguous(plan, id), "an output of the program is not contiguous");
  }

  bool is_contiguous(const Plan& plan, WindowId id) const {
    const Window& window = program_.windows[id];
    Index step = 1;
    bool is_dense = plan.sizes[window.offset] == 0;
    for (size_t dim = window.sizes.size(); dim-- > 0; step *= plan.sizes[window.sizes[dim]]) {
      is_dense &= plan.sizes[window.sizes[dim]] == 1 || plan.sizes[window.strides[dim]] == step;
    }
    return is_dense || step == 0;
  }

  // The planner leaves the outputs, and what does not fit in the workspace, to be allocated.
  void place_results(Fitted& fitted) const {
    for (const Step& step : fitted.plan.steps) {
      if (step.kind != Step::kAllocate) continue;
      const Buffer& buffer = program_.buffers[step.first];
      fitted.results.push_back({fitted.plan.buffers[step.first].slot, fitted.result_bytes});
      fitted.result_bytes += (fitted.plan.sizes[buffer.nbytes] + kAlignment - 1) / kAlignment * kAlignment;
      require_room(buffer.is_output && fitted.result_bytes <= room_);
    }
    require_room(fitted.bytes() <= room_);
  }

  // Only a tensor of the file that is no state can be packed. One for which there is no room is read where it lies.
  void pack_weights(Fitted& fitted, PackedWeights& weights) const {
    for (const Step& step : fitted.plan.steps) {
      const char*& packed = fitted.packed.emplace_back();
      Packing packing = step.kernel ? step.kernel->packing() : Packing{};
      if (packing.bytes == 0) continue;
      const auto& call = std::get<KernelCall>(program_.instructions[step.instruction].what);
      const Window& window = program_.windows[call.operands[packing.operand]];
      const Index tensor = program_.buffers[window.buffer].input - std::ssize(inputs_);
      if (tensor < 0 || variant_.is_state[tensor]) continue;
      const char* const operand = variant_.tensors[tensor].data() + fitted.plan.offset(window);
      packed = weights.find(program_.signatures[call.signature].prepare, *step.kernel, std::move(packing), operand,
                            room_ - std::max(fitted.bytes(), held_));
    }
  }

  const Variant& variant_;
  const Program& program_;
  const Tensors inputs_;
  const Index room_, held_;
};

}  // namespace fastexec
