// The evaluator of guards.

#pragma once

#include "memo.h"
#include "object.h"
#include "state.h"

namespace fastexec {

// What `configure` was given.
inline struct {
  PyObject *miss, *handover, *mismatch, *restart, *broken_path, *number_settings, *frame_callback;
  int has_accelerator;
} python;

// One call of a jitted function.
struct Call {
  PyObject *args, *kwargs;
  State state;

  Call(PyObject* args, PyObject* kwargs) : args(args), kwargs(kwargs) {
    require(state.read(python.number_settings, python.has_accelerator));
  }

  static Call from_pair(PyObject* pair) {
    PyObject *args, *kwargs;
    require(PyArg_ParseTuple(pair, "O!O!", &PyTuple_Type, &args, &PyDict_Type, &kwargs));
    return Call(args, kwargs);
  }
};

// The values that guards hand on, and the references that keep them alive.
struct Fetched {
  Registers registers;
  Pointers values;
};

class Guards {
 public:
  // (steps, tensors, groups of distinct objects, results, whether torch's state must be as it is now)
  explicit Guards(PyObject* parts) {
    PyObject *steps, *tensors, *groups, *results;
    require(PyArg_ParseTuple(parts, "OOOOp", &steps, &tensors, &groups, &results, &checks_state_));
    require(state_.read(python.number_settings, python.has_accelerator));
    for (PyObject* each : items_of(steps)) add_step(each);
    for (PyObject* each : items_of(tensors)) add_tensor(each);
    for (PyObject* each : items_of(groups)) {
      program_.groups.emplace_back(items_of(each).size()).sources = registers_in(each);
    }
    program_.results = registers_in(results);
    histories_.resize(program_.steps.size());
  }

  size_t result_count() const { return program_.results.size(); }
  size_t checks() const { return checks_; }
  size_t whole_runs() const { return whole_runs_; }

  [[gnu::always_inline]] bool check(const Call& call, Fetched& fetched) {
    ++checks_;
    if (checks_state_ && !(state_ == call.state)) return false;
    if (!memo_ || ++hits_ == kHitsBeforeReview || !memo_->holds(call.args)) [[unlikely]]
      return run_whole(call, fetched);
    // A step that calls Python may let another thread replace the memo.
    const Owned kept(Py_NewRef(memo_owner_.get()));
    return run(memo_->rest, call, fetched);
  }

  // The tuple of the results, or None.
  PyObject* call(PyObject* pair, PyObject*) {
    Fetched fetched;
    return check(Call::from_pair(pair), fetched) ? tuple_of(fetched.values) : Py_NewRef(Py_None);
  }

  int traverse(visitproc visit, void* arg) const {
    if (!memo_) return 0;
    for (const Owned& each : memo_->held) Py_VISIT(each.get());
    return 0;
  }

 private:
  // A memo that served this many calls has paid for itself, so the change that ends it counts against no step.
  static constexpr size_t kHitsToPayOff = 32;
  // What kept changing may have come to rest.
  static constexpr size_t kHitsBeforeReview = 1 << 14;

  std::vector<int> registers_in(PyObject* tuple) const { return indices_in(tuple, 0, program_.register_count); }

  void add_step(PyObject* description) {
    GuardStep& step = program_.steps.emplace_back();
    PyObject* operands;
    int op;
    require(PyArg_ParseTuple(description, "iOOnO", &op, &operands, &step.object, &step.number, &step.predicate));
    step.op = static_cast<Op>(op);
    for (const int operand : registers_in(operands)) step.operands.push_back(operand);
    program_.register_count += step.fetches();
  }

  // (registers, a list that holds an example, any_size). The example is taken out, so that it can die.
  void add_tensor(PyObject* description) {
    PyObject *source, *box;
    int any_size;
    require(PyArg_ParseTuple(description, "OOp", &source, &box, &any_size));
    const Owned example(require(PyObject_CallMethod(box, "pop", nullptr)));
    if (!is_plain_tensor(example.get())) throw std::invalid_argument("expected a plain tensor");
    program_.tensors.emplace_back(registers_in(source).at(0), Py_TYPE(example.get()), impl_of(example.get()), any_size);
  }

  static bool run(GuardProgram& program, const Call& call, Fetched& fetched) {
    if (!program.run(call.args, call.kwargs, fetched.registers)) {
      require(!PyErr_Occurred() || PyErr_ExceptionMatches(python.broken_path));
      PyErr_Clear();
      return false;
    }
    fetched.values.resize_for_overwrite(program.results.size());
    PyObject** next = fetched.values.data();
    for (const int source : program.results) *next++ = fetched.registers[source];
    return true;
  }

  [[gnu::noinline]] bool run_whole(const Call& call, Fetched& fetched) {
    if (hits_ == kHitsBeforeReview) {
      const bool is_trusting = std::ranges::all_of(histories_, [](const History& each) { return !each.changes; });
      if (is_trusting) return check(call, fetched);
      histories_.assign(histories_.size(), History());
    }
    ++whole_runs_;
    if (!run(program_, call, fetched)) {
      hits_ -= hits_ > 0 && hits_ != kHitsBeforeReview;
      return false;
    }
    auto memo = MemoWriter(program_, fetched.registers).write(histories_, hits_ < kHitsToPayOff);
    const auto destroy = [](PyObject* capsule) { delete static_cast<Memo*>(PyCapsule_GetPointer(capsule, nullptr)); };
    Owned owner(require(PyCapsule_New(memo.get(), nullptr, destroy)));
    hits_ = 0;
    memo_ = memo.release();
    memo_owner_.swap(owner);
    return true;
  }

  int checks_state_;
  State state_;
  Memo* memo_ = nullptr;
  Owned memo_owner_;  // unlike a shared_ptr, it counts without atomics
  size_t hits_ = 0, checks_ = 0, whole_runs_ = 0;
  GuardProgram program_;
  std::vector<History> histories_;
};

}  // namespace fastexec
