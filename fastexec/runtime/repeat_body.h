// Runs a program again and again inside a Repeat, on registers. Its plan, its workspace and the memory of its results
// last from trip to trip.

#pragma once

#include <ATen/SavedTensorHooks.h>

#include "repeat_code.h"

namespace fastexec::repeat {

// What the programs of one slice have in common.
struct Shared {
  Tape tape;
  bool has_other_threads = false;
  int layouts = 0;  // how many numbers for `Made::layout` are taken
  int moves = 0;    // grows whenever the memory of a steady tensor may have moved
  // Records share blocks of memory, since malloc takes longer for each than a small trip does.
  std::shared_ptr<char[]> block;
  char *free = nullptr, *end = nullptr;

  // `bytes` is a multiple of the alignment.
  char* take_memory(Index bytes) {
    constexpr Index kBlock = 1 << 16;
    if (end - free < bytes) {
      const Index length = std::max(bytes, kBlock / bytes * bytes);
      block.reset(new char[length + kAlignment]);
      free = block.get() + -reinterpret_cast<uintptr_t>(block.get()) % kAlignment, end = free + length;
    }
    return std::exchange(free, free + bytes);
  }
};

class BodyRun {
 public:
  enum Outcome { kDone, kWrongTurn, kFailed };

  // Returns null if the program cannot run on these registers here.
  static std::unique_ptr<BodyRun> start(const Body& body, Value* registers, Shared& shared) {
    if (!body.derivatives.empty() &&
        (autograd::AnomalyMode::is_enabled() || at::SavedTensorDefaultHooks::get_hooks())) {
      return nullptr;
    }
    c10::SmallVector<PyObject*, 32> inputs(body.is_steady.size());
    for (const SizeId id : body.program->symbols) {
      const Expression& symbol = body.program->expressions[id];
      if (symbol.kind == Expression::kNumber && !body.is_steady[symbol.first]) return nullptr;
      inputs[symbol.first] = shared.tape.show(registers[body.operands[symbol.first]]);
    }
    std::shared_ptr<const Plan> plan = plan_for(*body.program, inputs);
    // A Repeat keeps the GIL. A program that is long enough to give it away is therefore left to single trips.
    if (!plan || (shared.has_other_threads && plan->work >= kWorkWithoutGil)) return nullptr;
    auto run = std::make_unique<BodyRun>(body, std::move(plan), registers, shared);
    return run->admit_all() ? std::move(run) : nullptr;
  }

  BodyRun(const Body& body, std::shared_ptr<const Plan> plan, Value* registers, Shared& shared)
      : body_(body),
        program_(*body.program),
        plan_(std::move(plan)),
        shared_(shared),
        frame_(program_, *plan_),
        inputs_(program_.inputs.size()),
        outputs_(program_.outputs.size()) {
    for (size_t at = 0; at < inputs_.size(); ++at) {
      Input& input = inputs_[at];
      input.position = at, input.planned = plan_->inputs[at];
      input.value = &registers[body.operands[at]], input.base = &frame_.bases[input.planned.slot];
      input.is_float = dtype_of(program_.windows[program_.inputs[at]]) == c10::kDouble;
      if (!body.is_steady[at]) changing_.push_back(&input);
    }
    for (size_t at = 0; at < outputs_.size(); ++at) {
      const Window& window = program_.windows[program_.outputs[at]];
      const int slot = plan_->buffers[window.buffer].slot;
      Output& output = outputs_[at];
      output.id = program_.outputs[at], output.target = &registers[body.operands[inputs_.size() + at]];
      output.owner = &frame_.owners[slot], output.base = &frame_.bases[slot];
      output.bytes = plan_->sizes[program_.buffers[window.buffer].nbytes];
      output.version = program_.buffers[window.buffer].version;
      const bool is_only_saved = std::count(body.only_saved.begin(), body.only_saved.end(), int(at));
      if (plan_->is_adopted[window.buffer]) {
        output.role = window.is_number ? Output::kOtherNumber : Output::kAdopted;
      } else if (window.is_number) {
        output.role = Output::kNumber, output.dtype = *window.type.dtype;
        *output.base = reinterpret_cast<char*>(&output.number), output.owner->is_lent = true;
      } else if (is_only_saved) {
        output.role = Output::kSaved, output.owner->is_lent = true;
        output.offset =
            std::exchange(saved_bytes_, saved_bytes_ + (output.bytes + kAlignment) / kAlignment * kAlignment);
      } else {
        output.role = Output::kTensor, output.layout = shared.layouts++;
      }
    }
  }

  const Plan& plan() const { return *plan_; }
  bool has_effects() const { return program_.first_effect < int(program_.instructions.size()); }

  // Takes the inputs that are not steady from their registers. Returns false if the plan does not fit them.
  [[gnu::always_inline]] bool admit_again() {
    for (Input* input : changing_) {
      if (!admit(*input)) return false;
    }
    for (size_t at = 0; plan_->written_inputs && at < changing_.size(); ++at) {
      if (may_be_entangled(*changing_[at]) && is_entangled(*changing_[at])) return false;
    }
    if (std::exchange(moves_, shared_.moves) == shared_.moves) return true;
    const auto has_moved = [&](const Input& input) {
      return body_.is_steady[input.position] && input.storage && input.storage->data() != input.data;
    };
    return std::none_of(inputs_.begin(), inputs_.end(), has_moved);
  }

  // After kFailed and kWrongTurn nothing has changed. An error that has left a mark is thrown, as is any if `must_end`.
  [[gnu::always_inline]] Outcome run(bool must_end) {
    frame_.start_over();
    if (saved_bytes_) saved_ = shared_.take_memory(saved_bytes_);
    for (Output& output : outputs_) lend(output);
    try {
      frame_.run();
    } catch (const std::exception&) {
      if (frame_.position < program_.commit) {
        frame_.undo();
      } else if (frame_.position >= program_.first_effect) {
        bump_inputs();
        throw;
      }
      if (must_end) throw;
      return kFailed;
    }
    if (frame_.mismatch) return kWrongTurn;
    if (plan_->written_inputs) bump_inputs();
    for (Output& output : outputs_) take(output);
    for (const auto& derivative : body_.derivatives) record(derivative);
    if (body_.counted) ++body_.counted->calls;
    return kDone;
  }

  // Whether it writes to memory that the other one reads.
  bool disturbs(const BodyRun& reader) const {
    return std::any_of(inputs_.begin(), inputs_.end(), [&](const Input& input) {
      const auto overlaps = [&](const Input& other) { return input.overlaps(other); };
      return input.planned.is_written && std::any_of(reader.inputs_.begin(), reader.inputs_.end(), overlaps);
    });
  }

 private:
  // A result may be in a variable and in its old value while the next is made. Large ones are not worth keeping.
  static constexpr size_t kMostSpares = 4;
  static constexpr Index kLargestSpare = 1 << 20;

  struct Input {
    size_t position;
    const Value* value;
    char** base;
    Plan::Input planned;
    bool is_float;
    Index number = 0;
    int fitting_layout = kNone;
    const c10::StorageImpl* storage = nullptr;
    const void* data = nullptr;  // of that storage
    // For a steady input: what the tape calls it, and the aliases that records keep.
    int source = 0, generation = kNone;
    at::Tensor aliases[2];

    bool overlaps(const Input& other) const {
      const Span own = planned.used, others = other.planned.used;
      return *base + own.begin < *other.base + others.end && *other.base + others.begin < *base + own.end;
    }
  };

  struct Output {
    // An adopted tensor and the other number are results of the dispatcher. A saved one lies in `saved_`.
    enum Role { kTensor, kAdopted, kSaved, kNumber, kOtherNumber } role;
    WindowId id;
    Value* target;
    Frame::Owner* owner;
    char** base;
    Index bytes, offset = 0, number = 0;
    uint32_t version;
    DType dtype = DType::kBool;
    int layout = kNone;
    c10::SmallVector<Value, kMostSpares> spares;  // its latest tensors
    size_t oldest = 0;
    const Value* lent = nullptr;
  };

  bool admit_all() {
    const auto is_ready = [&](const Input& input) { return input.planned.is_first && prepare_to_write(input); };
    if (!std::all_of(inputs_.begin(), inputs_.end(), is_ready)) return false;
    if (!std::all_of(inputs_.begin(), inputs_.end(), [&](Input& input) { return admit(input); })) return false;
    moves_ = shared_.moves;
    const auto clashes = [&](const Input& input) { return input.planned.is_written && is_entangled(input); };
    return std::none_of(inputs_.begin(), inputs_.end(), clashes);
  }

  // A result that Python has never seen shares no memory with a steady input. Nor does a number.
  static bool may_be_entangled(const Input& input) {
    const Made* const made = input.value->made();
    return input.planned.is_written || !(input.planned.is_number || (made && made->known_layout() != kNone));
  }

  // Whether it overlaps another input, and one of the two is written to.
  bool is_entangled(const Input& input) const {
    return !input.planned.is_number && std::any_of(inputs_.begin(), inputs_.end(), [&](const Input& other) {
      return (input.planned.is_written || other.planned.is_written) && &other != &input && input.overlaps(other);
    });
  }

  // Asking for mutable data moves a copy-on-write tensor, and all of its views.
  bool prepare_to_write(const Input& input) const {
    if (!input.planned.is_written) return true;
    const at::Tensor* tensor = input.value->tensor();
    if (!tensor || !tensor->has_storage() || (tensor->is_inference() && !c10::InferenceMode::is_enabled()))
      return false;
    const void* const before = tensor->storage().data();
    if (tensor->storage().mutable_data() == before) return true;
    return ++shared_.moves, false;
  }

  [[gnu::always_inline]] bool admit(Input& input) {
    const Value& value = *input.value;
    if (input.planned.is_number) {
      input.number = value.bits();
      *input.base = reinterpret_cast<char*>(&input.number);
      return value.is_number() && input.is_float == (value.kind() == Value::kFloat);
    }
    const Made* const made = value.made();
    if (!made || input.fitting_layout == kNone || made->known_layout() != input.fitting_layout)
      return admit_tensor(input);
    *input.base = made->memory;
    return true;
  }

  [[gnu::noinline]] bool admit_tensor(Input& input) {
    const at::Tensor* tensor = input.value->tensor();
    if (!tensor || !prepare_to_write(input)) return false;
    const auto base = base_of_input(program_, *plan_, input.position, tensor->unsafeGetTensorImpl());
    if (!base) return false;
    const c10::Storage& storage = tensor->storage();
    input.storage = storage.unsafeGetStorageImpl(), input.data = storage.data();
    *input.base = *base;
    if (plan_->calls_aten || body_.is_steady[input.position]) {
      const Index offset = *base - static_cast<const char*>(input.data);
      frame_.owners[input.planned.slot] = {storage, offset, *tensor, program_.inputs[input.position]};
    } else if (const Made* made = input.value->made(); made && made->memory == *base) {
      input.fitting_layout = made->known_layout();
    }
    return true;
  }

  void bump_inputs() const {
    for (const int at : program_.bumps) {
      if (at >= frame_.position) return;
      const auto [buffer, times] = std::get<Bump>(program_.instructions[at].what);
      if (program_.buffers[buffer].input == kNone) continue;
      c10::TensorImpl* tensor = inputs_[program_.buffers[buffer].input].value->tensor()->unsafeGetTensorImpl();
      for (int left = tensor->version_counter().enabled() ? times : 0; left > 0; --left) tensor->bump_version();
    }
  }

  static bool is_free(const Value& spare) {
    const Made& made = *spare.made();
    return made.is_unused() && made.tensor.unsafeGetTensorImpl()->unsafe_storage().use_count() == 1;
  }

  [[gnu::always_inline]] void lend(Output& output) {
    if (output.role == Output::kSaved) *output.base = saved_ + output.offset;
    if (output.role != Output::kTensor) return;
    output.lent = nullptr;
    for (const Value& spare : output.spares) {
      if (!is_free(spare)) continue;
      output.lent = &spare, *output.base = spare.made()->memory;
      if (output.owner->storage) output.owner->storage = {};  // of a run that has not come to its end
      break;
    }
    output.owner->is_lent = output.lent;
  }

  [[gnu::always_inline]] void take(Output& output) {
    if (output.role == Output::kSaved) return;
    if (output.role == Output::kNumber && !frame_.has_big_ints()) {
      const numbers::Plain number = numbers::load(*output.base, output.dtype);
      *output.target = output.dtype == DType::kBool ? Value::Number(number.integer != 0)
                       : number.is_float            ? Value::Number(number.real)
                                                    : Value::Number(number.integer);
    } else if (output.lent && version_of(output.lent->made()->tensor) == output.version) {
      *output.target = *output.lent;
    } else {
      take_slowly(output);
    }
  }

  [[gnu::noinline]] void take_slowly(Output& output) {
    if (output.role == Output::kNumber || output.role == Output::kOtherNumber) {
      *output.target = Value(owned(frame_.python_number(output.id)));
      return;
    }
    *output.target = output.lent ? *output.lent : new_output(output);
    if (!output.target->made()) return;
    const c10::VariableVersion& counter = output.target->made()->tensor.unsafeGetTensorImpl()->version_counter();
    if (counter.enabled() && counter.current_version() != output.version) {
      const_cast<c10::VariableVersion&>(counter).set_version(output.version);
    }
  }

  Value new_output(Output& output) {
    const Window& window = program_.windows[output.id];
    at::Tensor tensor = frame_.output(output.id);
    *output.owner = {};
    if (!tensor.defined()) return Value(py::none());
    // The programs that read it have been planned for the layout of its fake.
    const bool keeps_layout = output.role == Output::kAdopted && (body_.is_hoisted || !body_.derivatives.empty());
    if (keeps_layout && !has_layout(*plan_, window, tensor.unsafeGetTensorImpl())) {
      const at::Tensor laid_out = at::detail::empty_strided_cpu(look_up(*plan_, window.sizes),
                                                                look_up(*plan_, window.strides), dtype_of(window));
      tensor = laid_out.copy_(tensor);
    }
    const Value made(std::move(tensor));
    made.made()->layout = output.layout, made.made()->memory = *output.base;
    if (output.role == Output::kAdopted || !body_.derivatives.empty() || output.bytes > kLargestSpare) return made;
    if (output.spares.size() < kMostSpares) return output.spares.emplace_back(made);
    return output.spares[output.oldest++ % kMostSpares] = made;
  }

  int source_of(Input& input) {
    Tape& tape = shared_.tape;
    const bool is_known = std::exchange(input.generation, tape.generation()) == tape.generation();
    if (!is_known || !body_.is_steady[input.position]) input.source = tape.source(*input.value);
    return input.source;
  }

  Record::Kept kept(size_t at, int form) {
    Input* const input = at < inputs_.size() ? &inputs_[at] : nullptr;
    const Output* const output = input ? nullptr : &outputs_.at(at - inputs_.size());
    if (output && output->role == Output::kSaved) return {Value::kObject, output->bytes, {}, *output->base};
    const Value& value = input ? *input->value : *output->target;
    if (value.is_number()) return {value.kind(), value.bits()};
    if (!value.tensor()) return {Value::kMade, 0};
    const int place = shared_.tape.place_of(value);
    at::Tensor tensor = place == kNone ? *value.tensor() : shared_.tape.without_history(place);
    // An alias stays on its memory if the user assigns to the input's `data`, as the views that eager saves do.
    if (input && (form == Derivative::kData || (form == Derivative::kDetached && place == kNone))) {
      at::Tensor& alias = input->aliases[form == Derivative::kData];
      if (!alias.defined() || !body_.is_steady[at]) {
        alias = form == Derivative::kData ? tensor.variable_data() : tensor.tensor_data();
      }
      tensor = alias;
    }
    return {Value::kMade, version_of(tensor), std::move(tensor)};
  }

  [[gnu::noinline]] void record(const std::shared_ptr<const Derivative>& derivative) {
    Record& added = shared_.tape.add_record(derivative);
    for (const int at : derivative->sources) added.sources.push_back(source_of(inputs_.at(at)));
    if (saved_bytes_) added.memory = shared_.block;
    added.kept.reserve(derivative->kept.size());
    for (const auto& [at, form] : derivative->kept) added.kept.push_back(kept(at, form));
    for (const int at : derivative->outputs) {
      const Value& result = *outputs_.at(at - inputs_.size()).target;
      TORCH_CHECK(result.made(), "a forward program of fastexec has left out a result");
      shared_.tape.add_output(result);
    }
  }

  const Body& body_;
  const TorchProgram& program_;
  const std::shared_ptr<const Plan> plan_;
  Shared& shared_;
  Frame frame_;
  std::vector<Input> inputs_;
  std::vector<Input*> changing_;
  std::vector<Output> outputs_;
  char* saved_ = nullptr;
  Index saved_bytes_ = 0;
  int moves_ = 0;
};

}  // namespace fastexec::repeat
