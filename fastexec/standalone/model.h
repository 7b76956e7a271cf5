// A loaded file: checks the inputs of a call, and finds the variant that serves them.

#pragma once

#include "executor.h"
#include "threads.h"

namespace fastexec {

class Model {
 public:
  Contents contents;
  const std::string description;

  Model(Contents read, int threads, Index memory_limit, CallTorch call_torch)
      : contents(std::move(read)),
        description("(" + listed(contents.inputs) + ") -> (" + listed(contents.outputs) + ")"),
        threads_(threads),
        room_(memory_limit - contents.bytes()),
        pool_(threads),
        executor_(call_torch) {
    if (room_ <= 0)
      throw BadFile("is too large: with its state it exceeds the memory limit of " + std::to_string(memory_limit) +
                    " bytes");
    size_t instructions = 1;
    for (const Variant& variant : contents.variants)
      instructions = std::max(instructions, variant.program.instructions.size());
    most_sizes_ = std::clamp(kPlannedInstructions / instructions, kFewestSizes, kMostSizes);
  }

  // A variant that meets a branch's other side is undone, and one that agrees with all that is then known runs next.
  void run(Tensors inputs, std::span<fastexec_tensor> outputs) {
    check(inputs, outputs.size());
    Fits* fits = &fits_for(inputs);
    pool_.enter();
    known_.clear();
    const std::string* refusal = nullptr;
    // Each turn adds to what is known, so a variant that was passed over cannot agree later.
    for (size_t at = 0; at < contents.variants.size(); ++at) {
      const Variant& variant = contents.variants[at];
      if (variant.path.size() < known_.size() || !std::equal(known_.begin(), known_.end(), variant.path.begin()))
        continue;
      if (!(*fits)[at]) {
        auto made = Fitter(variant, inputs, room_, held_).fit(threads_, ThreadPool::in_parallel, weights_);
        if (made && made->bytes() + weights_.bytes() > room_) {  // the tensors of a call come before packed weights
          fits_.clear();
          weights_.clear();
          fits = &fits_for(inputs);
          made = Fitter(variant, inputs, room_, held_).fit(threads_, ThreadPool::in_parallel, weights_);
        }
        if (made) held_ = std::max(held_, made->bytes());
        (*fits)[at] = std::move(made);
      }
      const Fitted* fitted = (*fits)[at]->get();
      if (!fitted) continue;
      const Index branch = executor_.run(variant, at, *fitted, inputs);
      if (branch == kNone) return executor_.finish(*fitted, outputs);
      known_.assign(variant.path.begin(), variant.path.begin() + branch + 1);
      known_.back() = !known_.back();
      refusal = &variant.refusals[branch];
    }
    throw WrongCall(FASTEXEC_WRONG_INPUT, refusal && !refusal->empty() ? *refusal : refusal_of_sizes(inputs));
  }

 private:
  // A long program keeps plans for fewer sets of sizes, since they are large.
  static constexpr size_t kFewestSizes = 8, kMostSizes = 256, kPlannedInstructions = 1 << 14;

  // By variant: nothing if it has not been tried, and null if it is for other sizes.
  using Fits = std::vector<std::optional<std::unique_ptr<Fitted>>>;

  static std::string listed(const std::vector<Port>& ports) {
    std::string text;
    for (const Port& port : ports) text += (text.empty() ? "" : ", ") + port.name + ": " + port.type();
    return text;
  }

  static std::string type_of(const fastexec_tensor& tensor) {
    const bool is_known = tensor.dtype >= 0 && tensor.dtype < std::ssize(kDTypeNames);
    std::string text(is_known ? kDTypeNames[tensor.dtype] : "an unknown dtype");
    if (tensor.rank < 0 || tensor.rank > FASTEXEC_MAX_RANK) return text + " of rank " + std::to_string(tensor.rank);
    text += "[";
    for (int dim = 0; dim < tensor.rank; ++dim) text += (dim ? ", " : "") + std::to_string(tensor.sizes[dim]);
    return text + "]";
  }

  static bool has_sizes(const fastexec_tensor& tensor, const Port& port) {
    if (tensor.rank != std::ssize(port.sizes)) return false;
    Index count = 1;
    for (int dim = 0; dim < tensor.rank; ++dim) {
      const Index size = tensor.sizes[dim];
      if (port.sizes[dim] == FASTEXEC_FREE_SIZE ? size < 0 : size != port.sizes[dim]) return false;
      if (__builtin_mul_overflow(count, std::max<Index>(size, 1), &count) || count >= 1LL << 48) return false;
    }
    return true;
  }

  void check(Tensors inputs, size_t output_count) const {
    if (inputs.size() != contents.inputs.size() || output_count != contents.outputs.size()) {
      throw WrongCall(FASTEXEC_WRONG_INPUT, "expected " + description + ", and got " + std::to_string(inputs.size()) +
                                                " inputs and room for " + std::to_string(output_count) + " outputs");
    }
    for (size_t at = 0; at < inputs.size(); ++at) {
      const Port& port = contents.inputs[at];
      const bool has_dtype = inputs[at].dtype == int(port.dtype);
      if (!has_dtype || !has_sizes(inputs[at], port)) {
        throw WrongCall(has_dtype ? FASTEXEC_WRONG_INPUT : FASTEXEC_WRONG_DTYPE,
                        "expected " + port.name + " to be " + port.type() + ", and got " + type_of(inputs[at]));
      }
      if (!inputs[at].data && bytes_of(inputs[at])) throw WrongCall(FASTEXEC_WRONG_INPUT, port.name + " has no data");
    }
    for (size_t at = 0; at < inputs.size(); ++at) {
      if (contents.inputs[at].is_written) require_apart(inputs, at);
    }
  }

  void require_apart(Tensors inputs, size_t written) const {
    const auto begin = [&](size_t at) { return reinterpret_cast<uintptr_t>(inputs[at].data); };
    const auto end = [&](size_t at) { return begin(at) + bytes_of(inputs[at]); };
    for (size_t at = 0; at < inputs.size(); ++at) {
      if (at == written || std::max(begin(at), begin(written)) >= std::min(end(at), end(written))) continue;
      throw WrongCall(FASTEXEC_WRONG_INPUT, "the program writes to " + contents.inputs[written].name +
                                                ", which shares memory with " + contents.inputs[at].name +
                                                ". Pass a copy");
    }
  }

  Fits& fits_for(Tensors inputs) {
    sizes_.clear();
    for (const fastexec_tensor& input : inputs) sizes_.insert(sizes_.end(), input.sizes, input.sizes + input.rank);
    if (const auto found = fits_.find(sizes_); found != fits_.end()) return found->second;
    if (fits_.size() >= most_sizes_) fits_.clear();
    return fits_.emplace(sizes_, Fits(contents.variants.size())).first->second;
  }

  std::string refusal_of_sizes(Tensors inputs) const {
    std::set<std::string> cases;
    for (const Variant& variant : contents.variants) cases.insert(variant.conditions);
    std::string expected, given;
    for (const std::string& each : cases) expected += (expected.empty() ? " where " : "; or where ") + each;
    for (const fastexec_tensor& input : inputs) given += (given.empty() ? "" : ", ") + type_of(input);
    return "expected (" + listed(contents.inputs) + ")" + expected + ", and got (" + given +
           "). Export again with an example of these sizes";
  }

  const int threads_;
  const Index room_;  // for the tensors of a call and the packed weights, in bytes
  Index held_ = 0;    // by the largest call so far
  size_t most_sizes_;
  ThreadPool pool_;
  Executor executor_;
  PackedWeights weights_;
  std::map<std::vector<Index>, Fits> fits_;  // by the sizes of all inputs
  // Of the call that is running.
  std::vector<Index> sizes_;
  std::vector<char> known_;  // the outcomes of its first branches
};

}  // namespace fastexec
