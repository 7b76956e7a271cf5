// The start of every extension: the way from a Python tensor to its TensorImpl, without pybind11 or ATen's ops.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <c10/core/TensorImpl.h>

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

}  // namespace fastexec
