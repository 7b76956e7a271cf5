// The part of torch's state that decides what a torch call does.

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <cstring>

namespace fastexec {

struct State {
  uint64_t included_keys, excluded_keys;  // autocast for each device type is among these
  uint64_t settings;                      // the number of the process's settings
  uint64_t modes;
  uint64_t autocast_dtypes;

  bool operator==(const State& other) const {
    return !((included_keys ^ other.included_keys) | (excluded_keys ^ other.excluded_keys) |
             (settings ^ other.settings) | (modes ^ other.modes) | (autocast_dtypes ^ other.autocast_dtypes));
  }

  // False if a Python exception is set. `number_settings` returns an int, and is asked only after a change.
  bool read(PyObject* number_settings, bool has_accelerator);
  // Whether a mode, a torch.func transform or torch.jit.trace expects to see each operation.
  bool is_intercepted() const;
};

}  // namespace fastexec
