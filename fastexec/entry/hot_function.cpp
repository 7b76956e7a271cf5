// The hot function in C++, and the module `fastexec_entry`.

#include "host_call.h"
#include "runner.h"
// Python.h must come first.
#ifdef __linux__
#include <sys/mman.h>
#include <ucontext.h>
#endif

namespace fastexec {
namespace {

// Whether Dynamo may be waiting for Python frames to compile. The Python hot function hides ours from it.
// Dynamo's evaluator stays installed for good once a compilation has raised, so only its callback tells.
bool frames_are_watched() {
  if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == _PyEval_EvalFrameDefault) return false;
  return Owned(require(PyObject_CallNoArgs(python.frame_callback))).get() != Py_None;
}

// Serves the usual calls, and leaves every other to the Python hot function.
class HotFunction {
 public:
  // (the Python hot function, the roots of the look-up, what handles a miss, (dict, key, usual value) for each flag)
  explicit HotFunction(PyObject* parts) {
    PyObject* flags;
    require(PyArg_ParseTuple(parts, "OO!OO", &hot_function, &PyList_Type, &roots_, &on_miss_, &flags));
    for (PyObject* each : items_of(flags)) {
      Flag& flag = flags_.emplace_back();
      require(PyArg_ParseTuple(each, "O!UO", &PyDict_Type, &flag.dict, &flag.key, &flag.usual));
      flag.hash = PyObject_Hash(flag.key);
      flag.version = version_of(flag.dict);
    }
  }

  PyObject* call(PyObject* args, PyObject* kwargs) {
    const Call call(args, kwargs ? kwargs : no_keywords_.get());
    if (call.state.is_intercepted() || !flags_are_usual() || frames_are_watched()) {
      return PyObject_Call(hot_function, args, kwargs);
    }
    PyObject* result = look_up(roots_, call);
    if (result && is_miss(result)) [[unlikely]] {
      const Owned miss(result), keywords(require(PyDict_Copy(call.kwargs)));
      result = PyObject_CallFunctionObjArgs(on_miss_, args, keywords.get(), result, nullptr);
    }
    while (result && Py_IS_TYPE(result, reinterpret_cast<PyTypeObject*>(python.handover))) {
      const Owned handover(result);
      const UncountedLevel ours;
      result = PyObject_CallOneArg(PyTuple_GET_ITEM(result, 0), PyTuple_GET_ITEM(result, 1));
    }
    return result;
  }

  PyObject* hot_function;

 private:
  struct Flag {
    PyObject *dict, *key, *usual;
    Py_hash_t hash;
    Version version;
    uint64_t usual_version = UINT64_MAX;
  };

  bool flags_are_usual() {
    for (Flag& flag : flags_) {
      if (flag.version && *flag.version == flag.usual_version) continue;
      if (_PyDict_GetItem_KnownHash(flag.dict, flag.key, flag.hash) != flag.usual) return false;
      if (flag.version) flag.usual_version = *flag.version;
    }
    return true;
  }

  PyObject *roots_, *on_miss_;
  std::vector<Flag> flags_;
  const Owned no_keywords_{require(PyDict_New())};  // an entry only reads it
};

// A class whose `__call__` is a slot reaches that by a look-up and a second call. This is the short way.
template <int kWhich>
struct Shortcut {
  static inline Py_ssize_t offset;

  static PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
    PyObject* slot = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(self) + offset);
    if (!slot) return PyErr_Format(PyExc_AttributeError, "__call__");
    const Owned callee(Py_NewRef(slot));
    return Py_IS_TYPE(slot, Object<HotFunction>::type) ? Object<HotFunction>::call(slot, args, kwargs)
                                                       : PyObject_Call(slot, args, kwargs);
  }

  static void install(PyObject* descriptor) {
    offset = reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member->offset;
    PyDescr_TYPE(descriptor)->tp_call = call;
  }
};

// Takes the descriptors of the slot `__call__` of jitted functions and of jitted modules.
PyObject* shorten_calls(PyObject*, PyObject* parts) {
  PyObject *function, *module;
  if (!PyArg_ParseTuple(parts, "O!O!", &PyMemberDescr_Type, &function, &PyMemberDescr_Type, &module)) return nullptr;
  Shortcut<0>::install(function);
  Shortcut<1>::install(module);
  Py_RETURN_NONE;
}

PyObject* configure(PyObject*, PyObject* parts) {
  if (!PyArg_ParseTuple(parts, "OOOOOOOp", &python.miss, &python.handover, &python.mismatch, &python.restart,
                        &python.broken_path, &python.number_settings, &python.frame_callback,
                        &python.has_accelerator)) {
    return nullptr;
  }
  Py_INCREF(parts);
  Py_RETURN_NONE;
}

PyObject* look_up_from_python(PyObject*, PyObject* parts) {
  PyObject *roots, *args, *kwargs;
  if (!PyArg_ParseTuple(parts, "O!O!O!", &PyList_Type, &roots, &PyTuple_Type, &args, &PyDict_Type, &kwargs)) {
    return nullptr;
  }
  return catching([&] { return look_up(roots, Call(args, kwargs)); });
}

// `Applier()[function, args]` is `function(*args)`. Unlike a call, a subscript lets no signal handler run after it.
struct Applier {
  explicit Applier(PyObject*) {}

  PyObject* call(PyObject* pair, PyObject*) {
    if (items_of(pair).size() != 2 || !PyTuple_Check(PyTuple_GET_ITEM(pair, 1))) {
      throw std::invalid_argument("expected a function and a tuple");
    }
    return PyObject_Call(PyTuple_GET_ITEM(pair, 0), PyTuple_GET_ITEM(pair, 1), nullptr);
  }

  static PyObject* subscript(PyObject* self, PyObject* pair) { return Object<Applier>::call(self, pair, nullptr); }
};

// A hash of a tensor's layout, at a fraction of the cost of making and hashing its `shape`.
PyObject* tensor_key(PyObject*, PyObject* object) {
  const c10::TensorImpl* tensor = is_plain_tensor(object) ? impl_of(object) : nullptr;
  if (!tensor || tensor->key_set().has(c10::DispatchKey::NestedTensor) || tensor->has_symbolic_sizes_strides())
    Py_RETURN_NONE;
  return catching([&] {
    if (tensor->layout() != c10::kStrided) Py_RETURN_NONE;
    constexpr uint64_t kOdd = 0x9E3779B97F4A7C15u;
    uint64_t key = (2 * static_cast<int>(tensor->dtype().toScalarType()) + tensor->requires_grad()) * kOdd;
    const auto sizes = tensor->sizes(), strides = tensor->strides();
    for (size_t dim = 0; dim < sizes.size(); ++dim) key = (key + sizes[dim] + (strides[dim] << 24)) * kOdd;
    return PyLong_FromLong((key ^ key >> 34) & ((1 << 30) - 1));
  });
}

// Calls a function in this thread, so with its modes and locals, but on a stack as large as a main thread's.
PyObject* on_large_stack(PyObject*, PyObject* function) {
#ifndef __linux__
  return PyObject_CallNoArgs(function);  // on macOS, Python gives each of its threads such a stack
#else
  constexpr size_t kBytes = 16 << 20, kGuardBytes = 64 << 10;
  struct Work {
    ucontext_t outside, inside;
    PyObject *function, *result;
  };
  static Work* starting;  // the GIL is held until it is read
  const auto work = std::unique_ptr<Work>(new (std::nothrow) Work{{}, {}, function, nullptr});
  if (!work) return PyErr_NoMemory();
  void* stack = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) return PyErr_NoMemory();
  mprotect(stack, kGuardBytes, PROT_NONE);
  getcontext(&work->inside);
  work->inside.uc_stack = {stack, 0, kBytes};
  work->inside.uc_link = &work->outside;
  void (*start)() = [] {
    Work* const own = starting;
    own->result = PyObject_CallNoArgs(own->function);
  };
  makecontext(&work->inside, start, 0);
  starting = work.get();
  swapcontext(&work->outside, &work->inside);
  munmap(stack, kBytes);
  return work->result;
#endif
}

template <size_t (Guards::*count)() const>
PyObject* get_count(PyObject* self, void*) {
  return PyLong_FromSize_t((Object<Guards>::of(self).*count)());
}

PyGetSetDef guards_attributes[] = {
    {"checks", get_count<&Guards::checks>, {}, {}, {}},
    {"whole_runs", get_count<&Guards::whole_runs>, {}, {}, {}},
    {},
};
PyGetSetDef host_call_attributes[] = {
    {"calls", [](PyObject* self, void*) { return PyLong_FromLong(Object<HostCall>::of(self).calls); }, {}, {}, {}},
    {},
};
// For the same reason as in `pass_for_method`, in compat/dynamo.py.
PyGetSetDef hot_function_attributes[] = {
    {"__func__",
     [](PyObject* self, void*) { return Py_NewRef(Object<HotFunction>::of(self).hot_function); },
     {},
     {},
     {}},
    {},
};
PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, nullptr},
    {"shorten_calls", shorten_calls, METH_VARARGS, nullptr},
    {"look_up", look_up_from_python, METH_VARARGS, nullptr},
    {"tensor_key", tensor_key, METH_O, nullptr},
    {"on_large_stack", on_large_stack, METH_O, nullptr},
    {"from_depth_zero", from_depth_zero, METH_O, nullptr},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fastexec_entry", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace fastexec

extern "C" __attribute__((visibility("default"))) PyObject* PyInit_fastexec_entry() {
  using namespace fastexec;
  return catching([] {
    Owned module(require(PyModule_Create(&definition)));
    Object<Guards>::add_to(module.get(), "fastexec_entry.Guards", guards_attributes);
    Object<Runner>::add_to(module.get(), "fastexec_entry.Runner", nullptr);
    Object<HotFunction>::add_to(module.get(), "fastexec_entry.HotFunction", hot_function_attributes);
    Object<HostCall>::add_to(module.get(), "fastexec_entry.HostCall", host_call_attributes);
    Object<Applier>::add_to(module.get(), "fastexec_entry.Applier", nullptr);
    Object<Applier>::type->tp_as_mapping->mp_subscript = Applier::subscript;
    return module.release();
  });
}
