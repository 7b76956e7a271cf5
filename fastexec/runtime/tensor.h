// The way between a Python tensor and its TensorImpl, without torch's headers for it, which take long to compile.

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <c10/core/TensorImpl.h>

#include <memory>

// From libtorch_python.
extern PyObject* THPVariableClass;
extern PyObject* ParameterClass;

namespace fastexec {

// Whether this is exactly a Tensor or a Parameter. Any other subclass may have semantics of its own.
inline bool is_plain_tensor(PyObject* object) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == THPVariableClass || type == ParameterClass;
}

// The TensorImpl in THPVariable's cdata. The object must be a tensor.
inline c10::TensorImpl* impl_of(PyObject* tensor) {
  return *reinterpret_cast<c10::TensorImpl**>(reinterpret_cast<char*>(tensor) + FASTEXEC_IMPL_OFFSET);
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

}  // namespace fastexec
