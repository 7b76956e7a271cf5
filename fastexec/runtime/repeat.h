// Runs a Repeat: many trips of a loop in one call, without Python's interpreter. entry/repeat/code.py has the idea.

#pragma once

#include <chrono>
#include <unordered_map>

#include "repeat_body.h"
#include "repeat_views.h"

namespace fastexec::repeat {

// One call of a Repeat. It lasts for about two milliseconds, so that signals and other threads get their turn.
class Slice {
 public:
  Slice(const Code& code, c10::ArrayRef<PyObject*> arguments)
      : code_(code),
        registers_(code.registers),
        is_armed_(code.entries),
        facts_(code.tensor_tests),
        views_(code.view_operations),
        runs_(code.bodies.size()) {
    require(arguments.size() == station_->arguments.size(), "a Repeat is given other arguments than its segment");
    for (const auto& [at, constant] : code.constants) registers_[at] = Value(py::handle(constant));
    for (size_t at = 0; at < arguments.size(); ++at)
      registers_[station_->arguments[at]] = Value(py::handle(arguments[at]));
    PyThreadState* const thread = PyThreadState_Get();
    shared_.has_other_threads =
        PyThreadState_Next(thread) || PyInterpreterState_ThreadHead(PyInterpreterState_Get()) != thread;
  }

  bool has_moved() const { return taken_ > 0; }

  // Goes from station to station, until no path fits or its time is up.
  void run() {
    while (const Path* path = station_->is_segment ? take_entry() : take_host_code()) {
      station_ = &code_.stations[path->next];
      work_ += kWorkOfOperation * path->operations.size() + 1;
      if (work_ > kMostWork || must_stop_) return;
      if (std::exchange(has_unknown_cost_, false) && Clock::now() - start_ > kLongest) return;
    }
  }

  // The state with which Python goes on. It raises `error` first, unless that is None.
  py::object state(py::handle error) {
    c10::SmallVector<PyObject*, 32> items{station_->stop};
    for (const int each : station_->stored) items.push_back(show(each));
    items.push_back(error.ptr());
    for (auto each = station_->stack.rbegin(); each != station_->stack.rend(); ++each) items.push_back(show(*each));
    shared_.tape.seal(/*keeps_registers=*/false);
    return packed(PyTuple_New(items.size()), items);
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Objects = c10::SmallVector<PyObject*, 16>;

  // One that gives its items without running any Python code.
  struct PlainIterator {
    Value value;
    Rows* rows;  // if that is what it is
  };

  // A slice ends by counted work where it can, so that gradients are added up in the same order in each run.
  static constexpr Index kMostWork = 20'000'000, kWorkOfOperation = 50, kWorkOfStep = 400;
  static constexpr std::chrono::milliseconds kLongest{20};
  // A slice in which branches keep going wrong ends early, so that a review sees it soon.
  static constexpr int kFewWrongTurns = 4, kPathsPerWrongTurn = 16;

  const Path* take_host_code() {
    for (const Path& path : station_->paths) {
      if (take(path)) return &path;
    }
    return nullptr;
  }

  // Arming checks all of an entry's guards. From then on, its path tests only what the loop changes.
  const Path* take_entry() {
    wrong_paths_.clear();
    for (const Path& path : station_->paths) {
      if (is_armed_[path.number] && take(path)) return counted(path);
      if (has_failed_) return nullptr;
    }
    for (const Path& path : station_->paths) {
      if (arm(path) && take(path)) return counted(path);
      if (has_failed_) return nullptr;
    }
    return nullptr;
  }

  const Path* counted(const Path& path) {
    ++taken_, ++*path.calls, ++code_.counts->taken;
    return &path;
  }

  [[gnu::noinline]] bool arm(const Path& path) {
    if (std::find(wrong_paths_.begin(), wrong_paths_.end(), &path) != wrong_paths_.end()) return false;
    before_python();  // which a guard may run
    const py::object arguments = packed(PyTuple_New(station_->arguments.size()), shown(station_->arguments));
    const py::dict keywords;
    const auto evaluate = [&](PyObject* guards) {
      return owned(PyObject_CallFunctionObjArgs(guards, arguments.ptr(), keywords.ptr(), nullptr));
    };
    if (evaluate(path.guards).is_none()) return false;
    ++code_.counts->armed;
    if (!is_armed_[path.number]) {
      const py::object values = evaluate(path.fetch);
      if (values.is_none()) return false;
      require(py::len(values) == path.fetched.size(), "a Repeat has fetched other values");
      for (size_t at = 0; at < path.fetched.size(); ++at) {
        registers_[path.fetched[at]] = Value(py::handle(PyTuple_GET_ITEM(values.ptr(), at)));
      }
    }
    is_armed_[path.number] = is_learning_ = true;
    return true;
  }

  // If it returns false, nothing has changed.
  bool take(const Path& path) {
    path_ = &path, has_run_ = has_effects_ = false;
    Value* const registers = registers_.data();
    for (const Operation& operation : path.operations) {
      if (perform(operation, registers[operation.out], registers[operation.first], registers[operation.last])) continue;
      // It may not have come to all of its tensors, whose facts must stem from one arming.
      if (std::exchange(is_learning_, false) && !has_run_) is_armed_[path.number] = false;
      return false;
    }
    is_learning_ = false;
    return true;
  }

  [[gnu::always_inline]] bool perform(const Operation& operation, Value& out, Value& first, Value& last) {
    switch (operation.op) {
      case Op::kMove:
        return out = first, true;
      case Op::kCompute:
        if (const auto result = compute(operation.number, first, last)) return out = *result, true;
        return call(operation);
      case Op::kNext:
        return advance(operation);
      case Op::kRun:
        return run_body(operation.number);
      case Op::kAppend:
        if (PyList_Append(first.box(), shared_.tape.show(last)) < 0) throw py::error_already_set();
        return has_effects_ = true;
      case Op::kTypeIs:
        return reinterpret_cast<PyObject*>(first.type()) == operation.object;
      case Op::kIs:
        return first.identity() == last.identity();
      case Op::kIsNot:
        return first.identity() != last.identity();
      case Op::kEquals:
        if (first.is_number() || last.is_number()) return first.kind() == last.kind() && first.bits() == last.bits();
        return first.identity() == last.identity() || passes(operation.object, first);
      case Op::kIsNumber:
        return first.is_number();
      case Op::kTruthIs:
        return first.is_number() ? (first.real() != 0) == operation.number : has_truth(first, operation.number);
      case Op::kTensorIs:
        if (is_learning_) [[unlikely]]
          learn(operation.number, first);
        return facts_[operation.number].hold_for(first);
      case Op::kDistinct:
        return are_distinct(operation);
      default:
        return perform_slowly(operation, out, first, last);
    }
  }

  [[gnu::noinline]] bool perform_slowly(const Operation& operation, Value& out, Value& first, Value& last) {
    switch (operation.op) {
      case Op::kSubscript:
        return is_plain_subscript(first, last) && take_item(operation, out, first, last);
      case Op::kItem:
        return take_item(operation, out, first, last);
      case Op::kGrad:
        if (!first.tensor()) return call(operation);
        if (shared_.tape.place_of(first) != kNone) return out = Value(py::none()), true;
        return out = grad_of(*first.tensor()), true;
      case Op::kSetGrad:
        return set_grad(first, last) || write(operation, out);
      case Op::kDetach: {
        if (!first.tensor()) return call(operation);
        const c10::TensorImpl* tensor = first.tensor()->unsafeGetTensorImpl();
        return out = Value(at::Tensor(tensor->shallow_copy_and_detach(tensor->version_counter(), false))), true;
      }
      case Op::kRequireGrad:
        require(first.tensor() != nullptr, "a Repeat expected a tensor");
        first.tensor()->set_requires_grad(true);
        return out = first, true;
      case Op::kSpend:
        return spend(operation), true;
      case Op::kTuple:
        return out = Value(packed(PyTuple_New(operation.operands.size()), shown(operation.operands))), true;
      case Op::kList:
        return out = Value(packed(PyList_New(operation.operands.size()), shown(operation.operands))), true;
      case Op::kUnpack:
        return unpack(operation, first);
      case Op::kWrite:
        return write(operation, out);
      default:
        return call(operation);
    }
  }

  [[gnu::noinline]] void learn(int test, const Value& tensor) { facts_[test] = TensorFacts(tensor); }

  PyObject* show(int at) { return shared_.tape.show(registers_[at]); }

  Objects shown(c10::ArrayRef<int> registers) {
    Objects objects;
    for (const int each : registers) objects.push_back(show(each));
    return objects;
  }

  // Before a call during which another thread may run.
  void before_python() {
    if (!shared_.has_other_threads) return;
    shared_.tape.seal(/*keeps_registers=*/true);
    ++shared_.moves;
  }

  // The objects for a function that may compute with them, or let another thread run.
  Objects arguments_for(c10::ArrayRef<int> registers) {
    const auto waits = [&](int each) { return shared_.tape.place_of(registers_[each]) != kNone; };
    if (std::any_of(registers.begin(), registers.end(), waits)) shared_.tape.seal(/*keeps_registers=*/true);
    before_python();
    has_unknown_cost_ = true;
    return shown(registers);
  }

  // The function changes nothing, so after a harmless error Python can simply make the call again.
  [[gnu::noinline]] bool call(const Operation& operation) {
    const Objects arguments = arguments_for(operation.operands);
    PyObject* const result = PyObject_Vectorcall(operation.object, arguments.data(), arguments.size(), nullptr);
    if (!result && !has_effects_ && PyErr_ExceptionMatches(operation.harmless_errors)) return PyErr_Clear(), false;
    return registers_[operation.out] = Value(owned(result)), true;
  }

  bool passes(PyObject* predicate, Value& value) {
    before_python();
    return owned(PyObject_CallOneArg(predicate, shared_.tape.show(value))).ptr() == Py_True;
  }

  bool take_item(const Operation& operation, Value& out, const Value& container, const Value& key) {
    const Value* view = shared_.has_other_threads ? nullptr : views_[operation.number].take(container, key);
    return view ? (out = *view, true) : call(operation);
  }

  // Replaces a gradient without giving the new one a Python object, so that a later trip can use its memory again.
  // Returns false unless the old one is like it, which shows that torch's setter would accept it.
  bool set_grad(const Value& owner, const Value& grad) {
    const at::Tensor* tensor = owner.kind() == Value::kObject ? owner.tensor() : nullptr;
    const Made* made = grad.made();
    if (!tensor || !made || made->known_layout() == kNone || made->on_tape != kNone || shared_.has_other_threads) {
      return false;
    }
    at::Tensor& old = tensor->mutable_grad();
    if (!old.defined() || old.key_set() != made->tensor.key_set() || old.dtype() != made->tensor.dtype() ||
        old.sizes() != made->tensor.sizes()) {
      return false;
    }
    old = made->tensor;
    grads_[tensor->unsafeGetTensorImpl()] = grad;
    return has_effects_ = true;
  }

  Value grad_of(const at::Tensor& tensor) const {
    const auto found = grads_.find(tensor.unsafeGetTensorImpl());
    const bool is_ours = found != grads_.end() && found->second.made()->tensor.is_same(tensor.grad());
    return is_ours ? found->second : Value(owned(THPVariable_Wrap(tensor.grad())));
  }

  // The first operand gets a node with edges to the others.
  void spend(const Operation& operation) {
    arguments_for(operation.operands);
    const NodePointer node = new_node<SpentBackward>();
    static_cast<SpentBackward&>(*node).complaint = py::handle(operation.object).cast<std::string>();
    for (const int each : operation.operands) require(registers_[each].tensor(), "a Repeat expected a tensor");
    for (const int each : c10::ArrayRef(operation.operands).slice(1)) {
      node->add_next_edge(autograd::impl::gradient_edge(*registers_[each].tensor()));
    }
    autograd::create_gradient_edge(const_cast<at::Tensor&>(*registers_[operation.first].tensor()), node);
  }

  bool write(const Operation& operation, Value& out) {
    // To be stored as `grad`, a tensor is looked at more closely.
    const bool is_for_tensor = !operation.operands.empty() && registers_[operation.first].tensor();
    const Objects arguments = is_for_tensor ? arguments_for(operation.operands) : shown(operation.operands);
    PyObject* const dict = !arguments.empty() && PyDict_Check(arguments[0]) ? arguments[0] : nullptr;
    const Py_ssize_t keys = dict ? PyDict_GET_SIZE(dict) : 0;
    has_effects_ = true;
    out = Value(owned(PyObject_Vectorcall(operation.object, arguments.data(), arguments.size(), nullptr)));
    // Armed paths take the keys of all dicts for granted.
    must_stop_ |= operation.number && dict && PyDict_GET_SIZE(dict) != keys;
    return true;
  }

  // The first `number` operands are compared with all.
  bool are_distinct(const Operation& operation) const {
    for (int at = 0; at < operation.number; ++at) {
      const Value& value = registers_[operation.operands[at]];
      const void* const identity = value.identity();
      const size_t end = value.object() ? operation.operands.size() : operation.number;  // the others are objects
      for (size_t other = at + 1; other < end; ++other) {
        if (registers_[operation.operands[other]].identity() == identity) return false;
      }
    }
    return true;
  }

  // The operands after the first take its items.
  bool unpack(const Operation& operation, const Value& sequence) {
    if (sequence.type() != &PyTuple_Type && sequence.type() != &PyList_Type) return false;
    const Value held = sequence;
    if (size_t(Py_SIZE(held.object())) != operation.operands.size() - 1) return false;
    for (size_t at = 1; at < operation.operands.size(); ++at) {
      registers_[operation.operands[at]] = Value(py::handle(PySequence_Fast_ITEMS(held.object())[at - 1]));
    }
    return true;
  }

  [[gnu::noinline]] bool advance(const Operation& operation) {
    Value& iterator = registers_[operation.first];
    const auto is_it = [&](const PlainIterator& each) { return each.value.object() == iterator.object(); };
    auto known = std::find_if(plain_iterators_.begin(), plain_iterators_.end(), is_it);
    if (known == plain_iterators_.end()) {
      const py::handle object = iterator.box();
      Rows* const rows = py::isinstance<Rows>(object) ? object.cast<Rows*>() : nullptr;
      if (!rows && !passes(operation.object, iterator)) return false;
      known = plain_iterators_.insert(plain_iterators_.begin(), {iterator, rows});
    }
    if (known->rows) {
      if (const Value* row = views_[operation.number].take_next(*known->rows)) {
        return registers_[operation.out] = *row, true;
      }
    } else if (PyObject* const item = PyIter_Next(iterator.object())) {
      return registers_[operation.out] = Value(owned(item)), true;
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    // Python ends the loop. It must not ask this iterator again, since a `zip` would take another item.
    iterator = Value(py::iter(py::tuple()));
    return false;
  }

  [[gnu::noinline]] bool run_body(int number) {
    const Body& body = code_.bodies[number];
    std::unique_ptr<BodyRun>& run = runs_[number];
    if (body.is_hoisted && run) return true;
    if (!run || !run->admit_again()) [[unlikely]] {
      run = nullptr;
      run = BodyRun::start(body, registers_.data(), shared_);
      if (!run) return has_effects_ ? run_by_python(body) : fail();
    }
    const BodyRun::Outcome outcome = run->run(/*must_end=*/has_effects_);
    work_ += run->plan().work + kWorkOfStep * run->plan().steps.size();
    has_unknown_cost_ |= run->plan().calls_aten;
    has_run_ = true;
    if (outcome == BodyRun::kFailed) return run = nullptr, fail();
    if (outcome == BodyRun::kWrongTurn) return note_wrong_turn();
    has_effects_ |= run->has_effects();
    if (body.is_hoisted) hoisted_.push_back(number);
    if (run->plan().written_inputs && !hoisted_.empty()) forget_hoisted_results(*run);
    return true;
  }

  bool fail() { return has_failed_ = true, false; }

  bool note_wrong_turn() {
    require(!has_effects_, "a Repeat has failed a check that it cannot undo");
    wrong_paths_.push_back(path_);
    ++code_.counts->wrong_turns;
    must_stop_ |= ++wrong_turns_ >= kFewWrongTurns && wrong_turns_ * kPathsPerWrongTurn > taken_;
    return false;
  }

  // An input of work that is done once may share its memory with a tensor that the loop writes to.
  void forget_hoisted_results(const BodyRun& writer) {
    std::erase_if(hoisted_, [&](int number) {
      if (writer.disturbs(*runs_[number])) runs_[number] = nullptr;
      return !runs_[number];
    });
  }

  // For a program that refuses its inputs when the path can no longer be left.
  bool run_by_python(const Body& body) {
    const size_t count = body.is_steady.size();
    const Objects inputs = arguments_for({body.operands.data(), count});
    const py::object outputs = owned(PyObject_Vectorcall(body.otherwise, inputs.data(), count, nullptr));
    size_t at = count;
    for (const py::handle each : outputs) registers_[body.operands.at(at++)] = Value(each);
    return must_stop_ = true;
  }

  const Code& code_;
  const Station* station_ = &code_.stations[0];
  const Path* path_ = nullptr;
  std::vector<Value> registers_;
  std::vector<PlainIterator> plain_iterators_;
  std::vector<char> is_armed_;      // by path
  std::vector<TensorFacts> facts_;  // as they were when their path was armed
  std::vector<MovingViews> views_;
  std::unordered_map<const c10::TensorImpl*, Value> grads_;  // by tensor, what `set_grad` has given it last
  Shared shared_;
  std::vector<std::unique_ptr<BodyRun>> runs_;
  std::vector<int> hoisted_;  // the bodies whose results still hold
  c10::SmallVector<const Path*, 4> wrong_paths_;
  const Clock::time_point start_ = Clock::now();
  Index work_ = 0, taken_ = 0, wrong_turns_ = 0;
  // Of the path that is being taken: it has just been armed, it has come to a program, it has changed something.
  bool is_learning_ = false, has_run_ = false, has_effects_ = false;
  bool has_failed_ = false, must_stop_ = false, has_unknown_cost_ = false;
};

// Returns the exception that ended the slice, or None.
inline py::object run_catching(Slice& slice) {
  const auto run = [&]() -> PyObject* {
    HANDLE_TH_ERRORS
    slice.run();
    return Py_None;
    END_HANDLE_TH_ERRORS
  };
  if (run()) return py::none();
  const py::error_already_set error;
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  return error.value();
}

// `parts` is (a capsule of the Code, its description). As a tuple, the collector sees into it.
inline PyObject* call_repeat(PyObject* parts, PyObject* const* arguments, Py_ssize_t count) {
  const Code& code = *static_cast<Code*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(parts, 0), nullptr));
  const auto run = [&]() -> PyObject* {
    HANDLE_TH_ERRORS
    Slice slice(code, {arguments, size_t(count)});
    const py::object error = run_catching(slice);
    return slice.has_moved() || !error.is_none() ? slice.state(error).release().ptr() : Py_NewRef(Py_None);
    END_HANDLE_TH_ERRORS
  };
  PyObject* const state = run();
  if (state != Py_None) return state;
  Py_DECREF(state);
  return PyObject_Vectorcall(code.single_trip, arguments, count, nullptr);
}

// A callable that takes the arguments of a segment and returns a state, as that segment does.
inline py::object new_repeat(const py::object& description) {
  static PyMethodDef method = {"repeat", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_repeat)),
                               METH_FASTCALL, nullptr};
  const py::capsule code(new Code(description), [](void* each) { delete static_cast<Code*>(each); });
  return owned(PyCFunction_New(&method, py::make_tuple(code, description).ptr()));
}

}  // namespace fastexec::repeat
