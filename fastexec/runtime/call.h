// A call of a program from Python: finds the plan, admits the inputs, runs, and makes the results.

#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "frame.h"
#include "tensor.h"

namespace fastexec {

// A long program keeps few plans, which are large, and cost little beside its run.
constexpr size_t kFewestPlans = 8, kMostPlans = 256, kPlannedInstructions = 4096;
// Below this, about 30 microseconds, handing the GIL over would cost more than other threads could gain.
constexpr Index kWorkWithoutGil = 300'000;

inline PyObject *mismatch_class, *restart_class;  // of errors.py

using Inputs = c10::ArrayRef<PyObject*>;

// As `keys_of` a tensor. Empty for a subclass, and for any other object.
inline c10::DispatchKeySet keys_of(PyObject* object) {
  return is_plain_tensor(object) ? keys_of(impl_of(object)) : c10::DispatchKeySet();
}

inline bool is_dense(PyObject* object) {
  const c10::DispatchKeySet keys = keys_of(object) - kLazyKeys;
  if (keys == c10::DispatchKeySet(c10::DispatchKey::CPU)) return true;
  return keys.has(c10::DispatchKey::Dense) && keys == keys_of(impl_of(object)->device());
}

// The value of an expression that reads an input.
inline std::optional<Index> read_symbol(const Expression& expression, Inputs inputs) {
  PyObject* input = inputs[expression.first];
  if (expression.kind == Expression::kNumber) {
    int overflow = 1;
    const Index value = PyLong_CheckExact(input) ? PyLong_AsLongLongAndOverflow(input, &overflow) : 0;
    return overflow ? std::nullopt : std::optional(value);
  }
  if (!is_dense(input) || expression.second >= impl_of(input)->dim()) return std::nullopt;
  return (expression.kind == Expression::kSize ? impl_of(input)->sizes()
                                               : impl_of(input)->strides())[expression.second];
}

// Returns null if the program was not recorded for these sizes.
inline std::shared_ptr<const Plan> new_plan(const Program& program, Inputs inputs, int threads) {
  auto sizes = sizes_of(program, [&](const Expression& symbol) { return read_symbol(symbol, inputs); });
  if (!sizes) return nullptr;
  return std::make_shared<const Plan>(Planner(program, std::move(*sizes), resources_of_torch(threads)).plan());
}

inline std::shared_ptr<const Plan> plan_for(TorchProgram& program, Inputs inputs) {
  const int threads = at::get_num_threads();
  if (program.symbols.empty() && program.latest && program.latest->threads == threads) return program.latest;
  c10::SmallVector<Index, 8> values;
  uint64_t key = threads;
  for (const SizeId id : program.symbols) {
    const std::optional<Index> value = read_symbol(program.expressions[id], inputs);
    if (!value) return nullptr;
    values.push_back(*value);
    key = key * 0x9E3779B97F4A7C15u + *value;
  }
  if (const auto found = program.plans.find(key); found != program.plans.end()) {
    const Plan& plan = *found->second;
    const auto is_equal = [&](Index value, SizeId id) { return plan.sizes[id] == value; };
    if (plan.threads == threads && std::equal(values.begin(), values.end(), program.symbols.begin(), is_equal)) {
      return program.latest = found->second;
    }
  }
  std::shared_ptr<const Plan> plan = new_plan(program, inputs, threads);
  if (!plan) return nullptr;
  const size_t most = std::clamp(kPlannedInstructions / (program.instructions.size() + 1), kFewestPlans, kMostPlans);
  if (program.plans.size() >= most) program.plans.clear();
  return program.latest = program.plans[key] = std::move(plan);
}

class Call {
 public:
  Call(const TorchProgram& program, const Plan& plan, Inputs inputs)
      : program_(program), plan_(plan), inputs_(inputs), frame_(program, plan) {}

  // Returns why the program cannot run on the inputs, or null. With `trusted`, guards have checked their layouts.
  // The reason is empty where eager's own behaviour is wanted: under a mode, and for a write that it refuses.
  const char* admit(bool trusted, bool consumes) {
    frame_.consumes_inputs = consumes;
    if (!trusted) {
      if (!(c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set).empty()) return "";
      for (size_t at = 0; at < inputs_.size(); ++at) {
        const Window& window = program_.windows[program_.inputs[at]];
        if (!window.is_number && !is_passed_on_from_host(at) &&
            !(keys_of(inputs_[at]) == keys_of(window) && has_layout(plan_, window, impl_of(inputs_[at])))) {
          return "a tensor has another type, device or layout than the one it was recorded for";
        }
      }
    }
    // First, since asking for mutable data moves a copy-on-write tensor, and all of its views.
    for (size_t at = 0; plan_.written_inputs && at < inputs_.size(); ++at) {
      if (!plan_.inputs[at].is_written) continue;
      c10::TensorImpl* tensor = impl_of(inputs_[at]);
      if (!tensor->version_counter().enabled() && !(tensor->is_inference() && c10::InferenceMode::is_enabled()))
        return "";
      if (tensor->has_storage()) tensor->unsafe_storage().mutable_data();
    }
    // Another thread may replace a tensor's data while the GIL is away.
    const bool holds = consumes || plan_.calls_aten || releases_gil();
    for (size_t at = 0; at < inputs_.size(); ++at) {
      if (const char* refusal = plan_.inputs[at].is_number ? admit_number(at) : admit_tensor(at, holds)) return refusal;
    }
    if (!plan_.written_inputs) return nullptr;
    const bool overlap =
        program_.uses_devices ? overlaps_in_one_space() : overlaps([](const Plan::Input&) { return true; });
    return overlap ? "a tensor that it writes to overlaps another" : nullptr;
  }

  PyObject* run(bool single) {
    std::exception_ptr error;
    // Not a destructor: at shutdown, taking the GIL back ends a daemon thread by unwinding it.
    PyThreadState* const thread = releases_gil() ? PyEval_SaveThread() : nullptr;
    bool restarts = false;
    try {
      frame_.run();
    } catch (const Misprediction&) {
      error = std::current_exception();
    } catch (const std::exception&) {
      error = std::current_exception();
      restarts = frame_.position < program_.commit;
    }
    if (thread) PyEval_RestoreThread(thread);
    if (restarts) {
      frame_.undo();
      PyErr_SetNone(restart_class);
      return nullptr;
    }
    if (error) {
      bump_inputs();
      std::rethrow_exception(error);
    }
    if (frame_.mismatch) return raise(*frame_.mismatch);
    Owned results(single ? result(program_.outputs[0]) : PyTuple_New(program_.outputs.size()));
    for (size_t at = 0; results && !single && at < program_.outputs.size(); ++at) {
      PyTuple_SET_ITEM(results.get(), at, result(program_.outputs[at]));
    }
    bump_inputs();
    if (!results) throw python_error();
    return results.release();
  }

  bool can_start_over() const { return frame_.position < program_.first_effect && !frame_.consumes_inputs; }

 private:
  // Whether an input is on the host where its fake was on a device, and just one operator is given it, as in eager.
  // So it is with the seed that CUDA's efficient attention saves for its backward pass.
  bool is_passed_on_from_host(size_t at) const {
    const Window& window = program_.windows[program_.inputs[at]];
    if (window.device.is_host()) return false;
    const Buffer& buffer = program_.buffers[window.buffer];
    const bool is_passed_on = buffer.only_window == program_.inputs[at] && buffer.first == buffer.last;
    if (!is_passed_on || buffer.is_written || keys_of(inputs_[at]) != c10::DispatchKeySet(c10::DispatchKey::CPU))
      return false;
    Window on_host = window;
    on_host.device = {};
    return has_layout(plan_, on_host, impl_of(inputs_[at]));
  }

  // Any call of a device may have to wait for it.
  bool releases_gil() const { return plan_.work >= kWorkWithoutGil || program_.uses_devices; }

  PyObject* raise(const Mismatch& mismatch) {
    const Owned details(
        Py_BuildValue("LN", static_cast<long long>(mismatch.label), frame_.python_number(mismatch.seen)));
    if (details) PyErr_SetObject(mismatch_class, details.get());
    return nullptr;
  }

  const char* admit_number(size_t at) {
    PyObject* number = inputs_[at];
    const c10::ScalarType dtype = dtype_of(program_.windows[program_.inputs[at]]);
    if (numbers_.empty()) numbers_.resize(inputs_.size());
    int overflow = 0;
    if (dtype == c10::kDouble && PyFloat_Check(number)) {
      numbers_[at] = c10::bit_cast<Index>(PyFloat_AS_DOUBLE(number));
    } else if (dtype != c10::kDouble && PyLong_Check(number)) {
      numbers_[at] = PyLong_AsLongLongAndOverflow(number, &overflow);
    } else {
      overflow = 1;
    }
    frame_.bases[plan_.inputs[at].slot] = reinterpret_cast<char*>(&numbers_[at]);
    return overflow ? "a number is of another type, or too large" : nullptr;
  }

  const char* admit_tensor(size_t at, bool holds) {
    const Plan::Input& input = plan_.inputs[at];
    const c10::TensorImpl* tensor = impl_of(inputs_[at]);
    if (!tensor->has_storage()) return "a tensor has no memory";
    const c10::Storage& storage = tensor->unsafe_storage();
    const Index offset = tensor->storage_offset() * Index(tensor->dtype().itemsize()) - input.offset;
    char* const base = static_cast<char*>(const_cast<void*>(storage.data())) + offset;
    if (!input.is_first) {
      const bool agrees = base == frame_.bases[input.slot] || tensor->numel() == 0;
      return agrees ? nullptr : "views of one tensor lie elsewhere than they were recorded";
    }
    if (!input.used.is_empty() &&
        (offset + input.used.begin < 0 || offset + input.used.end > Index(storage.nbytes()))) {
      return "a tensor reaches beyond its memory";
    }
    frame_.bases[input.slot] = base;
    if (holds) frame_.owners[input.slot] = {storage, offset, THPVariable_Unpack(inputs_[at]), program_.inputs[at]};
    return nullptr;
  }

  // Addresses can be compared only within a device. Those of MPS are handles, each of which starts a space of its own.
  bool overlaps_in_one_space() const {
    const auto space_of = [&](const Plan::Input& input) {
      const c10::Storage& storage = frame_.owners[input.slot].storage;
      const c10::Device device = storage ? storage.device() : c10::kCPU;
      return std::pair(device, device.is_mps() ? storage.data() : nullptr);
    };
    c10::SmallVector<std::pair<c10::Device, const void*>, 4> spaces;
    for (const Plan::Input& input : plan_.inputs) {
      if (!input.is_written || std::find(spaces.begin(), spaces.end(), space_of(input)) != spaces.end()) continue;
      spaces.push_back(space_of(input));
      if (overlaps([&](const Plan::Input& other) { return space_of(other) == spaces.back(); })) return true;
    }
    return false;
  }

  template <class Filter>
  bool overlaps(const Filter& counts) const {
    struct Range {
      const char *begin, *end;
      bool is_written;
    };
    c10::SmallVector<Range, 64> ranges;
    for (const Plan::Input& input : plan_.inputs) {
      const char* base = frame_.bases[input.slot];
      if (input.is_first && !input.used.is_empty() && counts(input)) {
        ranges.push_back({base + input.used.begin, base + input.used.end, input.is_written});
      }
    }
    std::sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) { return a.begin < b.begin; });
    const char *any_end = nullptr, *written_end = nullptr;
    for (const Range& range : ranges) {
      if (range.begin < (range.is_written ? any_end : written_end)) return true;
      any_end = std::max(any_end, range.end);
      if (range.is_written) written_end = std::max(written_end, range.end);
    }
    return false;
  }

  static void bump(c10::TensorImpl* tensor, int times) {
    for (int left = tensor->version_counter().enabled() ? times : 0; left > 0; --left) tensor->bump_version();
  }

  // For the writes that have been made.
  void bump_inputs() {
    for (const int at : program_.bumps) {
      if (at >= frame_.position) return;
      const auto [id, times] = std::get<Bump>(program_.instructions[at].what);
      const Buffer& buffer = program_.buffers[id];
      if (buffer.input == kNone) continue;
      const at::Tensor& held = frame_.owners[plan_.buffers[id].slot].tensor;
      bump(held.defined() ? held.unsafeGetTensorImpl() : impl_of(inputs_[buffer.input]), times);
    }
  }

  PyObject* result(WindowId id) {
    const Window& window = program_.windows[id];
    PyObject* made;
    if (window.is_number) {
      made = frame_.python_number(id);
    } else {
      at::Tensor tensor = frame_.output(id);
      if (tensor.defined()) bump(tensor.unsafeGetTensorImpl(), program_.buffers[window.buffer].version);
      made = THPVariable_Wrap(std::move(tensor));
    }
    if (!made) throw python_error();
    return made;
  }

  const Program& program_;
  const Plan& plan_;
  const Inputs inputs_;
  std::vector<Index> numbers_;
  Frame frame_;
};

}  // namespace fastexec
