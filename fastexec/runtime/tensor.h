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

[[gnu::noinline]] inline bool hides_class_attribute(PyTypeObject* type, PyObject* attributes) {
  PyObject* name;
  for (Py_ssize_t position = 0; PyDict_Next(attributes, &position, &name, nullptr);) {
    if (PyUnicode_CheckExact(name) && _PyType_Lookup(type, name)) return true;
  }
  return false;
}

// Whether a plain tensor has an attribute that hides one of its class, as after `x.sum = x.max`.
[[gnu::always_inline]] inline bool has_own_methods(PyObject* tensor) {
  // All plain tensors keep their dict in the same place. Most have none, or an empty one.
  static const auto offset = reinterpret_cast<char*>(_PyObject_GetDictPtr(tensor)) - reinterpret_cast<char*>(tensor);
  PyObject* attributes = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(tensor) + offset);
  return attributes && PyDict_GET_SIZE(attributes) && hides_class_attribute(Py_TYPE(tensor), attributes);
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

}  // namespace fastexec
