// Runs the guards of an entry as a straight-line program; native_guards.py writes it.
// A step fetches a value into the next register, or tests a register. Nothing is remembered between calls.

#include "tensor.h"
// Python.h must come first.
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "door.h"

namespace {

// In the order of native_guards.Op.
enum class Op { kConstant, kItem, kAttribute, kInstanceDict, kCall, kIs, kTypeIs, kSame, kLength, kLacks, kEquals, kPasses };

struct Step {
  Op op;
  int source;        // a register
  PyObject* object;  // borrowed from the program's description
  Py_ssize_t number;
  Py_ssize_t slot;  // where the key stood in its dict when the program was written: only a hint
};

struct TensorFacts {
  int source;
  c10::DispatchKeySet keys;  // they tell layouts, wrappers, inference tensors and the neg and conj bits apart
  caffe2::TypeMeta dtype;
  c10::Device device;
  bool requires_grad;
  c10::SmallVector<int64_t, 4> sizes, strides;

  TensorFacts(int source, const c10::TensorImpl* like)
      : source(source),
        keys(like->key_set()),
        dtype(like->dtype()),
        device(like->device()),
        requires_grad(like->requires_grad()),
        sizes(like->sizes().begin(), like->sizes().end()),
        strides(like->strides().begin(), like->strides().end()) {}

  bool describe(const c10::TensorImpl* tensor) const {
    if (tensor->key_set() != keys || tensor->dtype() != dtype || tensor->device() != device) return false;
    const auto actual_sizes = tensor->sizes(), actual_strides = tensor->strides();
    if (actual_sizes.size() != sizes.size() || tensor->requires_grad() != requires_grad) return false;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (actual_sizes[dim] != sizes[dim] || actual_strides[dim] != strides[dim]) return false;
    }
    return true;
  }
};

// Each holds a reference, since a step that calls Python may let another thread change what was read.
class Registers {
 public:
  explicit Registers(size_t capacity) { values_.resize_for_overwrite(capacity); }
  ~Registers() {
    for (size_t i = 0; i < filled_; ++i) Py_DECREF(values_[i]);
  }
  bool push(PyObject* owned) { return owned && (values_[filled_++] = owned); }
  PyObject* operator[](size_t index) const { return values_[index]; }

 private:
  c10::SmallVector<PyObject*, 1024> values_;
  size_t filled_ = 0;
};

PyObject* item_of(PyObject* container, const Step& step) {
  if (PyDict_CheckExact(container)) {
    PyObject *key, *value;
    Py_ssize_t position = step.slot;
    if (PyDict_Next(container, &position, &key, &value) && key == step.object) return Py_NewRef(value);
    return Py_XNewRef(PyDict_GetItemWithError(container, step.object));
  }
  if (PyTuple_CheckExact(container) && step.number >= 0 && step.number < PyTuple_GET_SIZE(container)) {
    return Py_NewRef(PyTuple_GET_ITEM(container, step.number));
  }
  return PyObject_GetItem(container, step.object);
}

// `description` is the function, followed by the registers of its arguments.
PyObject* call(PyObject* description, const Registers& registers) {
  c10::SmallVector<PyObject*, 8> arguments;
  for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(description); ++i) {
    arguments.push_back(registers[PyLong_AsLong(PyTuple_GET_ITEM(description, i))]);
  }
  return PyObject_Vectorcall(PyTuple_GET_ITEM(description, 0), arguments.data(), arguments.size(), nullptr);
}

bool passes(PyObject* predicate, PyObject* value) {
  PyObject* answer = PyObject_CallOneArg(predicate, value);
  const bool passed = answer == Py_True;
  Py_XDECREF(answer);
  return passed;
}

inline bool run(const Step& step, Registers& registers) {
  PyObject* value = registers[step.source];
  switch (step.op) {
    case Op::kConstant: return registers.push(Py_NewRef(step.object));
    case Op::kItem: return registers.push(item_of(value, step));
    case Op::kAttribute: return registers.push(PyObject_GetAttr(value, step.object));
    case Op::kInstanceDict: return registers.push(PyObject_GenericGetDict(value, nullptr));
    case Op::kCall: return registers.push(call(step.object, registers));
    case Op::kIs: return value == step.object;
    case Op::kTypeIs: return reinterpret_cast<PyObject*>(Py_TYPE(value)) == step.object;
    case Op::kSame: return value == registers[step.number];
    case Op::kLength: return (PyDict_Check(value) ? PyDict_GET_SIZE(value) : PyObject_Size(value)) == step.number;
    case Op::kLacks:
      if (!PyDict_Check(value)) return PySequence_Contains(value, step.object) == 0;
      return PyDict_GET_SIZE(value) == 0 || PyDict_Contains(value, step.object) == 0;
    case Op::kEquals:
      return value == step.object ||
             (Py_TYPE(value) == Py_TYPE(step.object) && PyObject_RichCompareBool(value, step.object, Py_EQ) == 1);
    case Op::kPasses: return passes(step.object, value);
  }
  return false;
}

struct Program {
  PyObject* description;
  const bool inference_mode = c10::InferenceMode::is_enabled();
  std::vector<Step> steps;
  std::vector<TensorFacts> tensors;
  std::vector<int> results;

  explicit Program(PyObject* steps) : description(steps) {}
  ~Program() { Py_DECREF(description); }

  static bool matches(const TensorFacts& facts, const Registers& registers) {
    PyObject* tensor = registers[facts.source];
    return fastexec::is_plain_tensor(tensor) && facts.describe(fastexec::impl_of(tensor));
  }

  // Also that no two of them are one object, by a small hash table.
  bool tensors_match(const Registers& registers) const {
    if (tensors.size() == 1) return matches(tensors[0], registers);
    size_t size = 2;
    while (size < 2 * tensors.size()) size *= 2;
    c10::SmallVector<PyObject*, 256> seen(size, nullptr);
    for (const auto& facts : tensors) {
      PyObject* tensor = registers[facts.source];
      if (!matches(facts, registers)) return false;
      size_t slot = (reinterpret_cast<uintptr_t>(tensor) * 0x9E3779B97F4A7C15u >> 40) & (size - 1);
      for (; seen[slot]; slot = (slot + 1) & (size - 1)) {
        if (seen[slot] == tensor) return false;
      }
      seen[slot] = tensor;
    }
    return true;
  }
};

// check(args, kwargs) returns the values that the entry needs, or None if a guard fails.
PyObject* check(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected args and kwargs");
  const auto& program = *static_cast<Program*>(PyCapsule_GetPointer(capsule, nullptr));
  if (c10::InferenceMode::is_enabled() != program.inference_mode) Py_RETURN_NONE;
  Registers registers(program.steps.size() + 2);
  registers.push(Py_NewRef(arguments[0]));
  registers.push(Py_NewRef(arguments[1]));
  for (const auto& step : program.steps) {
    if (!run(step, registers)) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  }
  if (!program.tensors_match(registers)) Py_RETURN_NONE;
  PyObject* results = PyTuple_New(program.results.size());
  for (size_t i = 0; results && i < program.results.size(); ++i) {
    PyTuple_SET_ITEM(results, i, Py_NewRef(registers[program.results[i]]));
  }
  return results;
}

PyMethodDef check_method = {"check", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(check)), METH_FASTCALL, nullptr};

// make(steps, results, tensors), where a step is (op, source, object, number, slot) and a tensor is (source, example).
PyObject* make(PyObject*, PyObject* arguments) {
  PyObject *steps, *results, *tensors;
  if (!PyArg_ParseTuple(arguments, "O!O!O!", &PyTuple_Type, &steps, &PyTuple_Type, &results, &PyTuple_Type, &tensors)) {
    return nullptr;
  }
  std::unique_ptr<Program> program(new Program(Py_NewRef(steps)));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(steps); ++i) {
    Step step{};
    int op;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(steps, i), "iiOnn", &op, &step.source, &step.object, &step.number, &step.slot)) {
      return nullptr;
    }
    step.op = static_cast<Op>(op);
    program->steps.push_back(step);
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(results); ++i) {
    program->results.push_back(PyLong_AsLong(PyTuple_GET_ITEM(results, i)));
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tensors); ++i) {
    int source;
    PyObject* example;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(tensors, i), "iO!", &source, THPVariableClass, &example)) return nullptr;
    program->tensors.emplace_back(source, fastexec::impl_of(example));
  }
  PyObject* capsule = PyCapsule_New(program.get(), nullptr, [](PyObject* self) {
    delete static_cast<Program*>(PyCapsule_GetPointer(self, nullptr));
  });
  if (!capsule) return nullptr;
  program.release();
  PyObject* function = PyCFunction_New(&check_method, capsule);
  Py_DECREF(capsule);
  return function;
}

// A hash of a tensor's sizes, at a fraction of the cost of making and hashing its `shape`.
PyObject* shape_key(PyObject*, PyObject* tensor) {
  uint64_t key = 0;
  if (fastexec::is_plain_tensor(tensor) && !fastexec::impl_of(tensor)->has_symbolic_sizes_strides()) {
    try {
      for (const auto size : fastexec::impl_of(tensor)->sizes()) key = (key + size + 1) * 0x9E3779B97F4A7C15u;
    } catch (const std::exception&) {  // a nested tensor has no sizes
    }
  }
  return PyLong_FromLong(key >> 34);
}

// by_shape(entries, position, MISS, args, kwargs): the look-up of entries that differ in one argument's shape.
PyObject* by_shape(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (count != 5 || !PyDict_Check(given[0]) || !PyTuple_Check(given[3])) {
    return PyErr_Format(PyExc_TypeError, "expected entries, position, MISS, args and kwargs");
  }
  const size_t position = PyLong_AsSize_t(given[1]);
  if (position >= static_cast<size_t>(PyTuple_GET_SIZE(given[3]))) return Py_NewRef(given[2]);
  PyObject* key = shape_key(nullptr, PyTuple_GET_ITEM(given[3], position));
  if (!key) return nullptr;
  PyObject* entry = PyDict_GetItem(given[0], key);  // the caller keeps `entries`, which never changes
  Py_DECREF(key);
  return entry ? PyObject_Vectorcall(entry, given + 3, 2, nullptr) : Py_NewRef(given[2]);
}

PyMethodDef methods[] = {
    {"make", make, METH_VARARGS, nullptr},
    {"shape_key", shape_key, METH_O, nullptr},
    {"by_shape", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(by_shape)), METH_FASTCALL, nullptr},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fastexec_entry", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* PyInit_fastexec_entry() {
  PyObject* module = PyModule_Create(&definition);
  PyObject* door = module ? PyType_FromSpec(&door_spec) : nullptr;  // from door.h, which comes before this file
  if (!door || PyModule_AddObjectRef(module, "Door", door) < 0) Py_CLEAR(module);
  Py_XDECREF(door);
  return module;
}
