// One run of a plan: its memory, the instruction loop, and the calls of the dispatcher. It can run without the GIL.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "load.h"
#include "memory.h"
#include "undo.h"

namespace fastexec {

// A check has failed, and all that came before it is undone.
struct Mismatch {
  Index label;
  WindowId seen;
};

// An operator's result has other sizes than on fake tensors.
struct Misprediction : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Frame {
 public:
  // What keeps a slot's memory alive. `tensor`, if there is one, is what the dispatcher is given for `window`.
  struct Owner {
    c10::Storage storage;
    Index offset = 0;  // of the buffer in it, in bytes
    at::Tensor tensor;
    WindowId window = kNone;
    bool is_lent = false;  // the caller has set the slot's base, so nothing is to be allocated
  };

  c10::SmallVector<char*, 64> bases;
  c10::SmallVector<Owner, 24> owners;
  int position = 0;  // the instruction that is running
  bool consumes_inputs = false;
  std::optional<Mismatch> mismatch;

  Frame(const TorchProgram& program, const Plan& plan)
      : owners(plan.slots),
        program_(program),
        plan_(plan),
        workspace_(plan.workspace_bytes),
        undo_log_(plan, workspace_.data() + plan.undo_offset) {
    bases.resize_for_overwrite(plan.slots);
    bases[0] = workspace_.data();
    for (const auto& [slot, data] : plan.constants) bases[slot] = data;
  }

  void run() {
    char** const data = reinterpret_cast<char**>(workspace_.data() + plan_.addresses_offset);
    char* const scratch = workspace_.data() + plan_.scratch_offset;
    const Place* const operands = plan_.operands.data();
    char* const* const starts = bases.data();
    for (const Step& step : plan_.steps) {
      if (step.kind == Step::kKernel) [[likely]] {
        const Place* place = operands + step.first;
        char **address = data, **const end = data + step.count;
        do *address++ = starts[place->slot] + place->offset, ++place;  // every kernel has an operand
        while (address < end);
        if (step.kernel->run(data, scratch)) [[likely]]
          continue;
      } else if (step.kind == Step::kAllocate && owners[plan_.buffers[step.first].slot].is_lent) {
        continue;
      }
      position = step.instruction;
      run_slowly(step);
      if (mismatch) return;
    }
    position = program_.instructions.size();
  }

  // Makes it ready for another run. The inputs stay as they are.
  void start_over() {
    position = 0;
    mismatch.reset();
    undo_log_.clear(workspace_.data() + plan_.undo_offset);
    if (big_ints_.empty()) [[likely]]
      return;
    const py::gil_scoped_acquire gil;
    big_ints_.clear();
  }

  bool has_big_ints() const { return !big_ints_.empty(); }

  // Takes back the writes to inputs and the random draws that came before the instruction at `position`.
  void undo() {
    stack_.clear();
    borrowed_.clear();
    for (auto at = program_.undos.rbegin(); at != program_.undos.rend(); ++at) {
      if (*at < position) call(std::get<Undo>(program_.instructions[*at].what).call);
    }
    undo_log_.restore();
    device_undo_log_.restore();
  }

  // A number as torch takes it for an argument. Reading one from a device waits for that, as `item()` does.
  c10::Scalar number(WindowId id) {
    if (const py::object* big = big_int(id)) return arithmetic::as_argument(*big);
    if (!program_.windows[id].device.is_host()) [[unlikely]] {
      const c10::impl::ExcludeDispatchKeyGuard below(kRecordedKeys);
      return tensor(id).item();
    }
    return arithmetic::read_number(address(id), dtype_of(program_.windows[id]));
  }

  // A new reference. Needs the GIL.
  PyObject* python_number(WindowId id) {
    const py::object* big = big_int(id);
    return big ? Py_NewRef(big->ptr()) : to_python(number(id));
  }

  at::Tensor output(WindowId id) {
    Owner& owner = owners[plan_.buffers[program_.windows[id].buffer].slot];
    if (std::exchange(owner.window, kNone) == id) return std::move(owner.tensor);
    return view(program_.windows[id], owner.storage, owner.offset);
  }

 private:
  char* address(WindowId id) const {
    const Place buffer = plan_.buffers[program_.windows[id].buffer];
    return bases[buffer.slot] + buffer.offset + plan_.offset(program_.windows[id]);
  }

  const py::object* big_int(WindowId id) const {
    for (const auto& [buffer, value] : big_ints_) {
      if (buffer == program_.windows[id].buffer) return &value;
    }
    return nullptr;
  }

  void compute(const Arithmetic& instruction) {
    const int function = instruction.function;
    const Window& out = program_.windows[instruction.out];
    using Operand = Arithmetic::Operand;
    const auto scalar = [&](const Operand& each) -> c10::Scalar {
      if (each.kind == Operand::kWindow) return number(each.id);
      if (each.kind == Operand::kSize) return plan_.sizes[each.id];
      return std::visit([](auto constant) { return c10::Scalar(constant); }, each.constant);
    };
    const auto is_big = [&](const Operand& each) { return each.kind == Operand::kWindow && big_int(each.id); };
    const Operand &first = instruction.operands.front(), &last = instruction.operands.back();
    const bool is_for_tensor = function == arithmetic::kItem || function == arithmetic::kConvert;
    if (is_for_tensor || !(is_big(first) || is_big(last))) {
      const c10::Scalar a = scalar(first), b = &first == &last ? a : scalar(last);  // a device is asked only once
      if (arithmetic::compute_plainly(function, a, b, address(instruction.out), dtype_of(out))) return;
    }
    const py::gil_scoped_acquire gil;
    py::list operands;
    for (const Operand& each : instruction.operands) {
      operands.append(
          py::reinterpret_steal<py::object>(is_big(each) ? python_number(each.id) : to_python(scalar(each))));
    }
    if (py::object big = arithmetic::compute_by_python(function, operands, address(instruction.out), dtype_of(out))) {
      big_ints_.emplace_back(out.buffer, std::move(big));
    }
  }

  void allocate(int buffer) {
    const int slot = plan_.buffers[buffer].slot;
    const Device device = program_.buffers[buffer].device;
    const Index bytes = plan_.sizes[program_.buffers[buffer].nbytes];
    owners[slot].storage = device.is_host() ? new_storage(bytes) : new_storage_on(device, bytes);
    bases[slot] = static_cast<char*>(owners[slot].storage.mutable_data());
  }

  at::Tensor view(const Window& window, c10::Storage storage, Index offset) const {
    auto tensor = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys_of(window),
                                                       caffe2::TypeMeta::fromScalarType(dtype_of(window)));
    const Index elements = (offset + plan_.offset(window)) / window.type.bytes;
    tensor->set_sizes_and_strides(c10::IntArrayRef(look_up(plan_, window.sizes)), look_up(plan_, window.strides),
                                  elements);
    return at::Tensor(std::move(tensor));
  }

  // Windows on one buffer get one storage, by which torch finds overlaps.
  at::Tensor tensor(WindowId id) {
    const Window& window = program_.windows[id];
    const Place place = plan_.buffers[window.buffer];
    const Owner& owner = owners[place.slot];
    if (owner.window == id) return owner.tensor;
    if (owner.storage) return view(window, owner.storage, owner.offset);
    TORCH_CHECK(window.device.is_host(), "a program reads a tensor on a device before it is made");
    for (const auto& [lender, storage] : borrowed_) {
      if (lender == window.buffer) return view(window, storage, 0);
    }
    const Buffer& buffer = program_.buffers[window.buffer];
    const size_t bytes = buffer.input == kNone ? plan_.sizes[buffer.nbytes] : plan_.inputs[buffer.input].used.end;
    borrowed_.emplace_back(window.buffer,
                           c10::Storage({}, bytes, c10::DataPtr(bases[place.slot] + place.offset, c10::kCPU)));
    return view(window, borrowed_.back().second, 0);
  }

  c10::IValue evaluate(const Argument& argument) {
    switch (argument.kind) {
      case Argument::kConstant:
        return argument.constant;
      case Argument::kSize:
        return plan_.sizes[argument.id];
      case Argument::kNumber:
        return number(argument.id);
      case Argument::kTensor:
        return tensor(argument.id);
      case Argument::kAlias:
        return tensor(argument.id).variable_data();
      case Argument::kWrapped:
        return wrapped(evaluate(argument.items[0]).toScalar());
      case Argument::kList:
        break;
    }
    c10::impl::GenericList items(argument.item_type);
    for (const Argument& item : argument.items) items.push_back(evaluate(item));
    return items;
  }

  void call(const AtenCall& call) {
    const Operator& callee = program_.operators[call.entry];
    const c10::impl::ExcludeDispatchKeyGuard below(callee.is_aten       ? kRecordedKeys
                                                   : callee.custom_name ? c10::autocast_dispatch_keyset
                                                                        : c10::DispatchKeySet());
    stack_.reserve(16);
    for (const Argument& argument : callee.arguments) stack_.push_back(evaluate(argument));
    (callee.custom_name ? defined_now(callee) : callee.op).callBoxed(stack_);
    size_t count = 0;
    const auto take = [&](const c10::IValue& result) {
      if (count < call.results.size() && call.results[count] != kNone) {
        receive(call, call.results[count], result.isTensor() ? result.toTensor() : at::Tensor());
      }
      ++count;
    };
    for (const c10::IValue& result : stack_) {
      if (!result.isList()) take(result);
      for (const c10::IValue& item : result.isList() ? result.toListRef() : c10::ArrayRef<c10::IValue>()) take(item);
    }
    if (count < call.results.size()) mispredicted(call);
    stack_.clear();
    borrowed_.clear();
  }

  static c10::OperatorHandle defined_now(const Operator& callee) {
    const auto op = c10::Dispatcher::singleton().findSchema(*callee.custom_name);
    TORCH_CHECK(op && op->schema().arguments().size() == callee.arguments.size(), *callee.custom_name,
                " has been removed or has got another schema since the forward pass");
    return *op;
  }

  [[noreturn]] void mispredicted(const AtenCall& call) const {
    if (const auto& name = program_.operators[call.entry].custom_name) {
      throw Misprediction(c10::str(*name, " returned other sizes or another dtype than its fake kernel. Mend that."));
    }
    throw Misprediction(c10::str("fastexec expected ", program_.operators[call.entry].op.schema().name(),
                                 " to return what it does on fake ",
                                 "tensors, and it did not. Pass fastexec_native=False, and please report this."));
  }

  void receive(const AtenCall& call, WindowId id, at::Tensor result) {
    const Window& window = program_.windows[id];
    const Buffer& buffer = program_.buffers[window.buffer];
    if (buffer.last == position && !buffer.is_output && buffer.input == kNone) return;
    if (plan_.is_adopted[window.buffer] && buffer.first == position) {
      const int slot = plan_.buffers[window.buffer].slot;
      const bool is_plain = result.defined() && result.has_storage() && !result.is_conj() && !result.is_neg();
      if (is_plain && is_borrowed(call, result.storage())) result = result.clone();
      if (buffer.only_window == id) {
        owners[slot] = {{}, 0, std::move(result), id};
        return;
      }
      if (is_plain && !window.is_lazy() && has_layout(plan_, window, result.unsafeGetTensorImpl())) {
        bases[slot] = static_cast<char*>(result.mutable_data_ptr());
        owners[slot] = {result.storage(), Index(result.storage_offset() * result.itemsize()), result, id};
        return;
      }
      allocate(window.buffer);
    }
    const at::Tensor target = tensor(id);
    if (!result.defined() || result.sizes() != target.sizes() || result.dtype() != target.dtype() ||
        result.device() != target.device()) {
      if (target.numel() == 0) return;
      mispredicted(call);
    }
    target.copy_(result);
  }

  bool is_borrowed(const AtenCall& call, const c10::Storage& storage) const {
    const auto is_it = [&](const c10::Storage& other) {
      return other.unsafeGetStorageImpl() == storage.unsafeGetStorageImpl();
    };
    const auto is_operands = [&](WindowId id) {
      const Owner& owner = owners[plan_.buffers[program_.windows[id].buffer].slot];
      return is_it(owner.tensor.defined() ? owner.tensor.unsafeGetTensorImpl()->unsafe_storage() : owner.storage);
    };
    return std::any_of(call.operands.begin(), call.operands.end(), is_operands) ||
           std::any_of(borrowed_.begin(), borrowed_.end(), [&](const auto& each) { return is_it(each.second); });
  }

  void run_instruction(const Instruction& instruction) {
    if (const auto* arithmetic = std::get_if<Arithmetic>(&instruction.what)) {
      compute(*arithmetic);
    } else if (const auto* check = std::get_if<Check>(&instruction.what)) {
      if (!big_int(check->window)) {
        const c10::Scalar seen = number(check->window);
        if (seen.equal(check->expected) || (seen.isBoolean() && seen.toBool() == check->expected)) return;
      }
      undo();
      mismatch = {check->label, check->window};
    } else if (const auto* kernel = std::get_if<KernelCall>(&instruction.what)) {
      TORCH_CHECK(kernel->otherwise, "a kernel of fastexec has refused its data");
      call(*kernel->otherwise);
    } else {
      call(std::get<AtenCall>(instruction.what));
    }
  }

  [[gnu::noinline]] void run_slowly(const Step& step) {
    switch (step.kind) {
      case Step::kAllocate:
        return allocate(step.first);
      case Step::kFree:
        if (consumes_inputs || program_.buffers[step.first].input == kNone) owners[plan_.buffers[step.first].slot] = {};
        return;
      case Step::kSaveWindow:
        if (!program_.windows[step.first].device.is_host()) return device_undo_log_.save(tensor(step.first));
        return undo_log_.save(program_.windows[step.first], address(step.first));
      case Step::kSaveGenerators:
        for (const at::Generator& generator : program_.generators) {
          generator.device().is_cpu() ? undo_log_.save(generator) : device_undo_log_.save(generator);
        }
        return undo_log_.save(at::detail::getDefaultCPUGenerator());
      default:
        return run_instruction(program_.instructions[step.instruction]);
    }
  }

  const TorchProgram& program_;
  const Plan& plan_;
  Workspace workspace_;
  UndoLog undo_log_;
  DeviceUndoLog device_undo_log_;
  torch::jit::Stack stack_;
  std::vector<std::pair<int, c10::Storage>> borrowed_;  // by buffer, for the operator that is running
  // The numbers that do not fit in their 64 bits, by buffer. A frame ends with the GIL held.
  std::vector<std::pair<int, py::object>> big_ints_;
};

}  // namespace fastexec
