// An entry from its guards to its result, and the look-up that finds it.

#pragma once

#include "epilogue.h"
#include "guards.h"
#include "recursion.h"
#include "samples.h"
#include "signals.h"

namespace fastexec {

inline bool is_miss(PyObject* result) { return Py_IS_TYPE(result, Py_TYPE(python.miss)); }

// The cell of an entry, as `new_cell` in stats.py makes it.
struct Tally {
  int64_t calls, restarts;
  Samples samples;  // of its computation
};

// Serves calls by one entry. `runner` in native.py says what its parts are.
class Runner {
 public:
  explicit Runner(PyObject* parts) {
    PyObject *guards, *inputs, *epilogue;
    Py_buffer counts;
    require(PyArg_ParseTuple(parts, "Ow*O!OOppOOpOOO", &guards, &counts, &PyList_Type, &last_, &report_, &original_,
                             &reruns_on_error_, &holds_signals_, &computation_, &inputs, &returns_one_, &epilogue,
                             &decisions_, &sampler_));
    tally_ = static_cast<Tally*>(counts.buf);  // the cell is never resized
    const bool fits = counts.len == sizeof(Tally);
    PyBuffer_Release(&counts);
    if (!fits) throw std::invalid_argument("expected the cell of an entry");
    guards_ = &Object<Guards>::checked(guards);
    inputs_ = indices_in(inputs, 0, guards_->result_count());
    if (computation_ != Py_None) epilogue_.emplace(epilogue, guards_->result_count());
  }

  // Returns `python.miss`, having changed nothing, if a guard fails.
  PyObject* serve(const Call& call) {
    Fetched fetched;
    if (!guards_->check(call, fetched)) return Py_NewRef(python.miss);
    if (sampler_ != Py_None && --hits_until_sample_ == 0) [[unlikely]]
      sample(call);
    ++tally_->calls;
    if (computation_ == Py_None) return call_original(call);
    if (PyList_GET_SIZE(last_) && PyList_GET_ITEM(last_, 0) != report_) PyList_SetItem(last_, 0, Py_NewRef(report_));
    Pointers chosen;
    chosen.resize_for_overwrite(inputs_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) chosen[i] = fetched.values[inputs_[i]];
    std::optional<HeldSignals> held;
    if (holds_signals_) held.emplace();
    PyObject* const returned = compute(chosen);
    if (!returned) [[unlikely]] {
      held.reset();
      return recover(call);
    }
    const Owned owned(returned);
    if (returns_one_) return epilogue_->run(fetched.values, returned);
    if (!is_sequence(returned)) throw std::invalid_argument("a trace returned no tuple");
    return epilogue_->run(fetched.values, {PySequence_Fast_ITEMS(returned), static_cast<size_t>(Py_SIZE(returned))});
  }

  PyObject* call(PyObject* pair, PyObject*) { return serve(Call::from_pair(pair)); }

 private:
  [[gnu::always_inline]] PyObject* compute(const Pointers& inputs) {
    const Stopwatch watch(tally_->samples, tally_->calls - 1);
    return PyObject_Vectorcall(computation_, inputs.data(), inputs.size(), nullptr);
  }

  // The sampler says how many hits are to pass until it sees the next; 0 is for ever.
  [[gnu::noinline]] void sample(const Call& call) {
    const Owned pause(require(PyObject_CallFunctionObjArgs(sampler_, call.args, call.kwargs, nullptr)));
    hits_until_sample_ = PyLong_AsLong(pause.get());
    require(!PyErr_Occurred());
  }

  PyObject* call_original(const Call& call) const {
    const UncountedLevel ours;
    return PyObject_Call(original_, call.args, PyDict_GET_SIZE(call.kwargs) ? call.kwargs : nullptr);
  }

  [[gnu::noinline]] PyObject* recover(const Call& call) {
    if (PyErr_ExceptionMatches(python.mismatch)) {
      --tally_->calls;
      PyObject *type, *value, *traceback;
      PyErr_Fetch(&type, &value, &traceback);
      PyErr_NormalizeException(&type, &value, &traceback);
      const Owned owned[] = {Owned(type), Owned(value), Owned(traceback)};
      PyObject* arguments[] = {decisions_, reinterpret_cast<PyBaseExceptionObject*>(value)->args};
      return PyObject_Vectorcall(reinterpret_cast<PyObject*>(Py_TYPE(python.miss)), arguments, 2, nullptr);
    }
    if (!PyErr_ExceptionMatches(reruns_on_error_ ? PyExc_Exception : python.restart)) return nullptr;
    PyErr_Clear();
    ++tally_->restarts;
    return call_original(call);
  }

  Guards* guards_;
  Tally* tally_;
  PyObject *last_, *report_, *original_, *computation_, *decisions_, *sampler_;
  long hits_until_sample_ = 1;
  int reruns_on_error_, holds_signals_, returns_one_;
  std::vector<int> inputs_;
  std::optional<Epilogue> epilogue_;
};

inline PyObject* serve_from_leaf(PyObject* leaf, const Call& call) {
  const Owned recent(Py_NewRef(require(PyList_GetItem(leaf, 0))));
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(leaf); ++i) {
    PyObject* runner = i ? PyList_GET_ITEM(leaf, i) : recent.get();  // a leaf only grows
    if (i && runner == recent.get()) continue;
    PyObject* result = Object<Runner>::checked(runner).serve(call);
    if (result != python.miss) {
      if (i) PyList_SetItem(leaf, 0, Py_NewRef(runner));
      return result;
    }
    Py_DECREF(result);
  }
  return Py_NewRef(python.miss);
}

[[gnu::noinline]] inline Owned branch_for(PyObject* question, PyObject* branches, const Call& call) {
  Fetched answer;
  if (!Object<Guards>::checked(question).check(call, answer) || answer.values.empty()) return nullptr;
  PyObject* branch = PyDict_GetItemWithError(branches, answer.values[0]);
  if (!branch && PyErr_Occurred()) {
    require(PyErr_ExceptionMatches(python.broken_path));
    PyErr_Clear();
  }
  return Owned(Py_XNewRef(branch));
}

// lookup.py says what a node is.
inline PyObject* serve_from(PyObject* node, const Call& call) {
  for (; PyTuple_Check(node) && Py_SIZE(node) >= 3; node = PyTuple_GET_ITEM(node, 2)) {
    if (const Owned branch = branch_for(PyTuple_GET_ITEM(node, 0), PyTuple_GET_ITEM(node, 1), call)) {
      PyObject* result = serve_from(branch.get(), call);
      if (result != python.miss) return result;
      Py_DECREF(result);
    }
  }
  return node == Py_None ? Py_NewRef(python.miss) : serve_from_leaf(node, call);
}

inline PyObject* look_up(PyObject* roots, const Call& call) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(roots); ++i) {
    const Owned root(Py_NewRef(PyList_GET_ITEM(roots, i)));
    PyObject* result = serve_from(root.get(), call);
    if (result != python.miss) return result;
    Py_DECREF(result);
  }
  return Py_NewRef(python.miss);
}

}  // namespace fastexec
