// Lets a function recurse through our callables as deep as it does in eager.

#pragma once

#include "object.h"
#include "platform.h"

namespace fastexec {

// Python counts a call of one of our objects as a level of recursion. While this lives, that level does not count.
class UncountedLevel {
 public:
  UncountedLevel() {
    if (nesting >= kNestingThatAlwaysFits && is_stack_nearly_full()) [[unlikely]] {
      PyErr_SetString(PyExc_RecursionError, "maximum recursion depth exceeded: the thread's stack is full");
      throw PythonError();
    }
    ++nesting;
    levels_left() += kLevels;
  }

  UncountedLevel(const UncountedLevel&) = delete;

  ~UncountedLevel() {
    --nesting;
    levels_left() -= kLevels;
  }

 private:
#if PY_VERSION_HEX >= 0x030C0000
  // Calls in C have a limit of their own, and entering the interpreter from C takes up to three more levels of it.
  static constexpr int kLevels = 4;
  int& levels_left() { return thread_->c_recursion_remaining; }
#else
  static constexpr int kLevels = 1;
  int& levels_left() { return thread_->recursion_remaining; }
#endif
  static constexpr int kNestingThatAlwaysFits = 16;
  static constexpr size_t kSpareBytes = 192 << 10;
  static inline thread_local int nesting = 0;

  [[gnu::noinline]] static bool is_stack_nearly_full() {
    static thread_local const uintptr_t lowest = bottom_of_stack();
    return reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - lowest < kSpareBytes;
  }

  PyThreadState* const thread_ = PyThreadState_Get();
};

// Calls a function with all of the recursion limit ahead of it, as tracing needs however deep the user's call is.
inline PyObject* from_depth_zero(PyObject*, PyObject* function) {
  PyThreadState* const thread = PyThreadState_Get();
#if PY_VERSION_HEX >= 0x030C0000
  int& levels_left = thread->py_recursion_remaining;
#else
  int& levels_left = thread->recursion_remaining;
#endif
  const int depth = Py_GetRecursionLimit() - levels_left;
  levels_left += depth;
  PyObject* const result = PyObject_CallNoArgs(function);
  levels_left -= depth;
  return result;
}

}  // namespace fastexec
