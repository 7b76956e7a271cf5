// A call in host code. It is in C++ so that the callee finds the user's frame right above its own, as in eager.

#pragma once

#include "recursion.h"
// Python.h must come first.
#include <algorithm>
#include <chrono>

namespace fastexec {

// Counts the operations on tensors that this thread makes while it lives, but for those inside others and those that
// only convert. It changes nothing that they do, which a dispatch mode would. In operation_count.cpp.
class OperationCount {
 public:
  OperationCount();
  ~OperationCount();
  long so_far() const;

 private:
  long start_;
};

class HostCall {
 public:
  // (a list that holds the call's replacement or None, what is shown the first callee before it is called, what is
  // told a callee, its operations and its seconds, the value that stands below a callable that is no method); see
  // host_calls.py
  explicit HostCall(PyObject* parts) {
    require(PyArg_ParseTuple(parts, "O!OOO", &PyList_Type, &replacement_, &meet_, &note_work_, &no_self_));
  }

  // The first argument is the callee.
  PyObject* call(PyObject* args, PyObject* kwargs) {
    c10::ArrayRef<PyObject*> items = items_of(args);
    if (items.size() > 1 && items[0] == no_self_) items = items.slice(1);
    if (items.empty()) throw std::invalid_argument("expected a callee");
    const UncountedLevel ours;
    if (calls++ == 0) Py_DECREF(require(PyObject_CallOneArg(meet_, items[0])));
    const Owned replacement(Py_NewRef(require(PyList_GetItem(replacement_, 0))));
    // A built-in, such as eval, may need the very frame that calls it.
    if (replacement.get() != Py_None && !PyCFunction_Check(items[0])) {
      return PyObject_VectorcallDict(replacement.get(), items.data(), items.size(), kwargs);
    }
    return --calls_until_watch_ > 0 ? call_plainly(items, kwargs) : call_watched(items, kwargs);
  }

  long calls = 0;

 private:
  // A prime, so that the watches do not keep missing work that comes every fourth or tenth call.
  static constexpr long kLongestPause = 61;

  static PyObject* call_plainly(c10::ArrayRef<PyObject*> items, PyObject* kwargs) {
    return PyObject_VectorcallDict(items[0], items.data() + 1, items.size() - 1, kwargs);
  }

  [[gnu::noinline]] PyObject* call_watched(c10::ArrayRef<PyObject*> items, PyObject* kwargs) {
    calls_until_watch_ = pause_ = std::min(pause_ + 1, kLongestPause);
    Owned result;
    long operations;
    std::chrono::duration<double> time;
    {
      const OperationCount count;
      const auto start = std::chrono::steady_clock::now();
      result.reset(require(call_plainly(items, kwargs)));
      time = std::chrono::steady_clock::now() - start;
      operations = count.so_far();
    }
    Py_DECREF(require(PyObject_CallFunction(note_work_, "Old", items[0], operations, time.count())));
    return result.release();
  }

  PyObject *replacement_, *meet_, *note_work_, *no_self_;
  long calls_until_watch_ = 0, pause_ = 0;
};

}  // namespace fastexec
