// Makes a callable Python type of a C++ class.

#pragma once

#include "tensor.h"
// Python.h must come first.
#include <new>
#include <stdexcept>
#include <vector>

namespace fastexec {

// Thrown where a Python exception is set.
struct PythonError {};

template <class T>
T require(T result) {
  if (!result) throw PythonError();
  return result;
}

template <class Work>
[[gnu::always_inline]] inline PyObject* catching(Work work) {
  try {
    return work();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

// A Body is made from the tuple of its arguments, which the object keeps, so it may borrow from them.
template <class Body>
struct Object {
  PyObject_HEAD PyObject* parts;  // null until the body is made
  Body body;

  static inline PyTypeObject* type;

  static Body& of(PyObject* self) { return reinterpret_cast<Object*>(self)->body; }

  static Body& checked(PyObject* self) {
    if (Py_IS_TYPE(self, type)) return of(self);
    PyErr_Format(PyExc_TypeError, "expected a %s", type->tp_name);
    throw PythonError();
  }

  static PyObject* make(PyTypeObject*, PyObject* parts, PyObject*) {
    return catching([&] {
      Owned self(require(type->tp_alloc(type, 0)));
      new (&of(self.get())) Body(parts);
      reinterpret_cast<Object*>(self.get())->parts = Py_NewRef(parts);
      return self.release();
    });
  }

  static PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
    return catching([&] { return of(self).call(args, kwargs); });
  }

  // It needs no tp_clear: like a tuple, it can only be in a cycle with something mutable.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    PyObject* parts = reinterpret_cast<Object*>(self)->parts;
    Py_VISIT(type);
    Py_VISIT(parts);
    if constexpr (requires { &Body::traverse; }) return parts ? of(self).traverse(visit, arg) : 0;
    return 0;
  }

  static void free(PyObject* self) {
    PyObject_GC_UnTrack(self);
    if (PyObject* parts = reinterpret_cast<Object*>(self)->parts) {
      of(self).~Body();
      Py_DECREF(parts);
    }
    type->tp_free(self);
    Py_DECREF(type);
  }

  static void add_to(PyObject* module, const char* name, PyGetSetDef* attributes) {
    PyType_Slot slots[] = {
        {Py_tp_new, reinterpret_cast<void*>(make)},          {Py_tp_call, reinterpret_cast<void*>(call)},
        {Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {Py_tp_dealloc, reinterpret_cast<void*>(free)},
        {attributes ? Py_tp_getset : 0, attributes},         {},
    };
    PyType_Spec spec = {name, sizeof(Object), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    type = reinterpret_cast<PyTypeObject*>(require(PyType_FromSpec(&spec)));
    require(PyModule_AddType(module, type) == 0);
  }
};

inline c10::ArrayRef<PyObject*> items_of(PyObject* tuple) {
  require(PyTuple_Size(tuple) >= 0);
  return {&PyTuple_GET_ITEM(tuple, 0), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

// The ints in a tuple, which must lie in [low, high).
inline std::vector<int> indices_in(PyObject* tuple, long low, long high) {
  std::vector<int> indices;
  for (PyObject* item : items_of(tuple)) {
    const long index = PyLong_AsLong(item);
    require(!PyErr_Occurred());
    if (index < low || index >= high) throw std::out_of_range("an index is out of range");
    indices.push_back(index);
  }
  return indices;
}

inline PyObject* tuple_of(c10::ArrayRef<PyObject*> items) {
  PyObject* tuple = require(PyTuple_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i) PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

}  // namespace fastexec
