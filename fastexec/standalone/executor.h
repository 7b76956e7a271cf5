// Runs a fitted variant: the instruction loop of an exported program, and the memory that it works in.

#pragma once

#include "fitting.h"
#include "numbers.h"

namespace fastexec {

// Runs one of torch's operators, given the program's sizes and the addresses of its buffers. Returns 0 if it succeeds.
using CallTorch = int (*)(int variant, int instruction, const Index* sizes, char* const* buffers);

// Its memory only grows, so a call like an earlier one allocates nothing.
class Executor {
 public:
  explicit Executor(CallTorch call_torch) : call_torch_(call_torch) {}

  // Returns kNone, or else the branch that has gone the other way. All writes are then undone.
  Index run(const Variant& variant, int variant_index, const Fitted& fitted, Tensors inputs) {
    variant_ = &variant, variant_index_ = variant_index, plan_ = &fitted.plan;
    prepare_memory(fitted, inputs);
    char** const data = reinterpret_cast<char**>(workspace_.data() + plan_->addresses_offset);
    char* const scratch = workspace_.data() + plan_->scratch_offset;
    for (const Step& step : plan_->steps) {
      if (step.kind == Step::kKernel) {
        const Place* places = plan_->operands.data() + step.first;
        for (int at = 0; at < step.count; ++at) data[at] = bases_[places[at].slot] + places[at].offset;
        const char* const packed = fitted.packed[&step - plan_->steps.data()];
        if (!(packed ? step.kernel->run_packed(data, scratch, packed) : step.kernel->run(data, scratch))) {
          run_other(step.instruction);
        }
      } else if (step.kind == Step::kSaveWindow) {
        save(step.first);
      } else if (step.kind == Step::kOther) {
        const auto* check = std::get_if<Check>(&variant.program.instructions[step.instruction].what);
        if (!check) {
          run_other(step.instruction);
        } else if (numbers::as<bool>(number(check->window)) != bool(check->expected)) {
          undo();
          return check->label;
        }
      }
    }
    return kNone;
  }

  // Hands out the results of a run that has ended. The next run writes elsewhere, so it can read them.
  void finish(const Fitted& fitted, std::span<fastexec_tensor> outputs) {
    std::swap(results_, handed_out_);
    results_.reserve(fitted.result_bytes);
    for (size_t at = 0; at < outputs.size(); ++at) {
      const WindowId id = variant_->program.outputs[at];
      const Window& window = variant_->program.windows[id];
      outputs[at] = {address(id), int32_t(*window.type.dtype), int32_t(window.sizes.size()), {}};
      for (size_t dim = 0; dim < window.sizes.size(); ++dim) outputs[at].sizes[dim] = plan_->sizes[window.sizes[dim]];
    }
  }

 private:
  void prepare_memory(const Fitted& fitted, Tensors inputs) {
    workspace_.reserve(plan_->workspace_bytes);
    results_.reserve(fitted.result_bytes);
    bases_.resize(plan_->slots);
    bases_[0] = workspace_.data();
    for (size_t at = 0; at < plan_->inputs.size(); ++at) {
      bases_[plan_->inputs[at].slot] =
          at < inputs.size() ? static_cast<char*>(inputs[at].data) : variant_->tensors[at - inputs.size()].data();
    }
    for (const Place result : fitted.results) bases_[result.slot] = results_.data() + result.offset;
    saved_.clear();
    saved_end_ = workspace_.data() + plan_->undo_offset;
  }

  char* address(WindowId id) const {
    const Window& window = variant_->program.windows[id];
    const Place buffer = plan_->buffers[window.buffer];
    return bases_[buffer.slot] + buffer.offset + plan_->offset(window);
  }

  DType dtype(WindowId id) const {
    const std::optional<DType> found = variant_->program.windows[id].type.dtype;
    require(found.has_value(), "a number of the program is complex");
    return *found;
  }

  Number number(WindowId id) const { return numbers::read(address(id), dtype(id)); }

  void save(WindowId id) {
    saved_.emplace_back(id, saved_end_);
    plan_->for_each_run(variant_->program.windows[id], address(id), [&](char* run, Index bytes) {
      std::memcpy(std::exchange(saved_end_, saved_end_ + bytes), run, bytes);
    });
  }

  void undo() {
    for (auto saved = saved_.rbegin(); saved != saved_.rend(); ++saved) {
      const char* copy = saved->second;
      plan_->for_each_run(variant_->program.windows[saved->first], address(saved->first),
                          [&](char* run, Index bytes) { std::memcpy(run, std::exchange(copy, copy + bytes), bytes); });
    }
  }

  void compute(const Arithmetic& instruction) {
    using Operand = Arithmetic::Operand;
    const auto value = [&](const Operand& each) -> Number {
      if (each.kind == Operand::kWindow) return number(each.id);
      return each.kind == Operand::kSize ? plan_->sizes[each.id] : each.constant;
    };
    const std::vector<Operand>& operands = instruction.operands;
    Number result = value(operands[0]);
    if (operands.size() == 1 && instruction.function != arithmetic::kSum) {
      result = numbers::compute(instruction.function, result, result);
    }
    for (size_t at = 1; at < operands.size(); ++at)
      result = numbers::compute(instruction.function, result, value(operands[at]));
    numbers::write(address(instruction.out), dtype(instruction.out), result);
  }

  // Arithmetic, one of torch's operators, or a kernel that has declined.
  void run_other(int at) {
    const Instruction& instruction = variant_->program.instructions[at];
    if (const auto* arithmetic = std::get_if<Arithmetic>(&instruction.what)) return compute(*arithmetic);
    if (const auto* call = std::get_if<KernelCall>(&instruction.what); call && call->otherwise->entry == kNone) {
      const auto& [kernel, failure] = variant_->notes[at];
      const bool takes_indices = kernel == "gather" || kernel.starts_with("scatter") || kernel == "nll_loss";
      throw WrongCall(takes_indices ? FASTEXEC_WRONG_INDEX : FASTEXEC_FAILED, failure);
    }
    buffers_.assign(variant_->program.buffers.size(), nullptr);
    for (const WindowId id : instruction.touched) {
      const int buffer = variant_->program.windows[id].buffer;
      buffers_[buffer] = bases_[plan_->buffers[buffer].slot] + plan_->buffers[buffer].offset;
    }
    require(call_torch_(variant_index_, at, plan_->sizes.data(), buffers_.data()) == 0,
            "an operator of torch has failed");
  }

  const CallTorch call_torch_;
  Memory workspace_, results_, handed_out_;
  std::vector<char*> bases_;    // by slot
  std::vector<char*> buffers_;  // for an operator of torch
  // The windows on inputs that were written to before a check, each with the address of its copy.
  std::vector<std::pair<WindowId, const char*>> saved_;
  char* saved_end_ = nullptr;
  // Of the latest run.
  const Variant* variant_ = nullptr;
  const Plan* plan_ = nullptr;
  int variant_index_ = 0;
};

}  // namespace fastexec
