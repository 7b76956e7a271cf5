// The hot function in C++. It serves plain hits, and leaves every other call to the Python one.

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace at::impl {
bool torch_function_mode_enabled();  // from libtorch_cpu, whose header for it takes seconds to compile
}

namespace {

struct Door {
  PyObject_HEAD
  // (the Python hot function, the table, "look_up", MISS, then (dict, key, value) for each flag of a usual call)
  PyObject* parts;
};

// Dispatch modes, torch.func transforms and torch.jit.trace each add a key to the thread's set.
bool is_usual(PyObject* parts) {
  const auto added = c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set;
  if (!added.empty() || at::impl::torch_function_mode_enabled()) return false;
  for (Py_ssize_t i = 4; i < PyTuple_GET_SIZE(parts); i += 3) {
    if (PyDict_GetItem(PyTuple_GET_ITEM(parts, i), PyTuple_GET_ITEM(parts, i + 1)) != PyTuple_GET_ITEM(parts, i + 2)) {
      return false;
    }
  }
  return true;
}

PyObject* enter(PyObject* self, PyObject* args, PyObject* kwargs) {
  PyObject* parts = reinterpret_cast<Door*>(self)->parts;
  static PyObject* const no_keywords = PyDict_New();  // an entry only reads it
  if (is_usual(parts) && no_keywords) {
    PyObject* look_up = PyObject_GetAttr(PyTuple_GET_ITEM(parts, 1), PyTuple_GET_ITEM(parts, 2));
    PyObject* arguments[] = {args, kwargs ? kwargs : no_keywords};
    PyObject* result = look_up ? PyObject_Vectorcall(look_up, arguments, 2, nullptr) : nullptr;
    Py_XDECREF(look_up);
    if (result != PyTuple_GET_ITEM(parts, 3)) return result;
    Py_DECREF(result);
  }
  return PyObject_Call(PyTuple_GET_ITEM(parts, 0), args, kwargs);
}

PyObject* new_door(PyTypeObject* type, PyObject* parts, PyObject*) {
  if (PyTuple_GET_SIZE(parts) % 3 != 1 || PyTuple_GET_SIZE(parts) < 4) return PyErr_Format(PyExc_TypeError, "bad parts");
  PyObject* self = type->tp_alloc(type, 0);
  if (self) reinterpret_cast<Door*>(self)->parts = Py_NewRef(parts);
  return self;
}

int visit_door(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(reinterpret_cast<Door*>(self)->parts);
  return 0;
}

void free_door(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_XDECREF(reinterpret_cast<Door*>(self)->parts);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* python_function(PyObject* self, void*) {
  return Py_NewRef(PyTuple_GET_ITEM(reinterpret_cast<Door*>(self)->parts, 0));
}

// For the same reason as in `pass_for_method`, in compat/dynamo.py.
PyGetSetDef door_attributes[] = {{"__func__", python_function, {}, {}, {}}, {}};

PyType_Slot door_slots[] = {
    {Py_tp_getset, door_attributes},
    {Py_tp_new, reinterpret_cast<void*>(new_door)},
    {Py_tp_call, reinterpret_cast<void*>(enter)},
    {Py_tp_traverse, reinterpret_cast<void*>(visit_door)},
    {Py_tp_dealloc, reinterpret_cast<void*>(free_door)},
    {},
};
PyType_Spec door_spec = {"fastexec_entry.Door", sizeof(Door), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, door_slots};

}  // namespace
