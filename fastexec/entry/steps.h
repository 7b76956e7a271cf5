// Guards as a straight-line program, which native.py writes. A step fetches a value into the next register, or tests
// some registers.

#pragma once

#include "tensor.h"
// Python.h must come first.
#include <c10/core/UndefinedTensorImpl.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>
#include <vector>

namespace fastexec {

// In the order of native.Op. Those before kIs fetch.
enum class Op {
  kConstant,
  kItem,
  kAttribute,
  kInstanceDict,
  kGrad,
  kCall,
  kIs,
  kTypeIs,
  kSame,
  kLength,
  kLacks,
  kKeys,
  kEquals,
  kPasses,
};

// Its objects are borrowed from the description of the program.
struct GuardStep {
  Op op;
  c10::SmallVector<int, 2> operands;  // registers
  PyObject* object;                   // a key, a name, a function, or what is expected
  Py_ssize_t number;                  // an index, a length, or the hash of a key
  PyObject* predicate;                // decides what cannot be decided here

  bool fetches() const { return op < Op::kIs; }
};

using Pointers = c10::SmallVector<PyObject*, 32>;

// Each holds a reference, since a step that calls Python may let another thread change what was read.
class Registers {
 public:
  Registers() = default;
  Registers(const Registers&) = delete;
  ~Registers() {
    for (size_t i = 0; i < filled_; ++i) Py_DECREF(values_[i]);
  }
  void make_room(size_t count) { values_.resize_for_overwrite(count); }
  bool push(PyObject* owned) { return owned && (values_[filled_++] = owned); }
  PyObject* operator[](size_t index) const { return values_[index]; }

 private:
  Pointers values_;
  size_t filled_ = 0;
};

inline bool is_sequence(PyObject* value) {
  return PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_LIST_SUBCLASS);
}

inline bool is_indexed(PyObject* value, const GuardStep& step) {
  return is_sequence(value) && PyLong_CheckExact(step.object);
}

// Where a list or a tuple keeps the item that a step names, if it has it.
inline PyObject** slot_of_item(PyObject* sequence, const GuardStep& step) {
  const Py_ssize_t index = step.number < 0 ? step.number + Py_SIZE(sequence) : step.number;
  return index >= 0 && index < Py_SIZE(sequence) ? PySequence_Fast_ITEMS(sequence) + index : nullptr;
}

inline Py_hash_t hash_of_key(const GuardStep& step) { return step.number == -1 ? -2 : step.number; }

inline PyObject* stored_item(PyObject* dict, const GuardStep& step) {
  return _PyDict_GetItem_KnownHash(dict, step.object, hash_of_key(step));
}

inline PyObject* item_of(PyObject* container, const GuardStep& step) {
  if (PyDict_Check(container)) return Py_XNewRef(stored_item(container, step));
  if (!is_indexed(container, step)) return PyObject_GetItem(container, step.object);
  PyObject** slot = slot_of_item(container, step);
  return slot ? Py_NewRef(*slot) : nullptr;
}

inline Py_ssize_t length_of(PyObject* container) {
  if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
  return is_sequence(container) ? Py_SIZE(container) : PyObject_Size(container);
}

inline bool has_no_grad(PyObject* tensor) {
  if (!is_plain_tensor(tensor)) return false;
  // A Tensor is one pointer.
  return *reinterpret_cast<c10::TensorImpl* const*>(&impl_of(tensor)->grad()) == c10::UndefinedTensorImpl::singleton();
}

// True only if they are the same value, as `records.exactly` has it. Runs no Python.
inline bool surely_equal(PyObject* value, PyObject* expected) {
  if (value == expected) return true;
  if (Py_TYPE(value) != Py_TYPE(expected)) return false;
  if (PyFloat_CheckExact(value)) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(value)) == std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(expected));
  }
  if (PyTuple_CheckExact(value) && Py_SIZE(value) == Py_SIZE(expected)) {
    for (Py_ssize_t i = 0; i < Py_SIZE(value); ++i) {
      PyObject *item = PyTuple_GET_ITEM(value, i), *other = PyTuple_GET_ITEM(expected, i);
      if (item != other && (PyTuple_CheckExact(item) || !surely_equal(item, other))) return false;
    }
    return true;
  }
  return (PyLong_CheckExact(value) || PyUnicode_CheckExact(value)) &&
         PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
}

// An OrderedDict keeps its order elsewhere.
inline bool surely_has_keys(PyObject* dict, PyObject* keys) {
  if (!PyDict_Check(dict) || PyDict_GET_SIZE(dict) != Py_SIZE(keys)) return false;
  if (Py_SIZE(keys) > 1 && !PyDict_CheckExact(dict) && PyODict_Check(dict)) return false;
  PyObject* key;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, nullptr); ++i) {
    if (!surely_equal(key, PyTuple_GET_ITEM(keys, i))) return false;
  }
  return true;
}

inline bool passes(PyObject* predicate, PyObject* value) {
  return Owned(PyObject_CallOneArg(predicate, value)).get() == Py_True;
}

[[gnu::noinline]] inline PyObject* call(const GuardStep& step, const Registers& registers) {
  c10::SmallVector<PyObject*, 8> arguments;
  for (const int operand : step.operands) arguments.push_back(registers[operand]);
  return PyObject_Vectorcall(step.object, arguments.data(), arguments.size(), nullptr);
}

// False if the test fails, the value is not there, or a Python exception is set.
[[gnu::always_inline]] inline bool run(const GuardStep& step, Registers& registers) {
  PyObject* value = step.operands.empty() ? nullptr : registers[step.operands[0]];
  switch (step.op) {
    case Op::kConstant:
      return registers.push(Py_NewRef(step.object));
    case Op::kItem:
      return registers.push(item_of(value, step));
    case Op::kGrad:
      if (has_no_grad(value)) return registers.push(Py_NewRef(Py_None));
      [[fallthrough]];
    case Op::kAttribute:
      return registers.push(PyObject_GetAttr(value, step.object));
    case Op::kInstanceDict:
      return registers.push(PyObject_GenericGetDict(value, nullptr));
    case Op::kCall:
      return registers.push(call(step, registers));
    case Op::kIs:
      return value == step.object;
    case Op::kTypeIs:
      return reinterpret_cast<PyObject*>(Py_TYPE(value)) == step.object;
    case Op::kSame:
      return value == registers[step.operands[1]];
    case Op::kLength:
      return length_of(value) == step.number;
    case Op::kLacks:
      if (PyDict_Check(value)) return !stored_item(value, step) && !PyErr_Occurred();
      return PySequence_Contains(value, step.object) == 0;
    case Op::kKeys:
      return surely_has_keys(value, step.object) || passes(step.predicate, value);
    case Op::kEquals:
      return surely_equal(value, step.object) || passes(step.predicate, value);
    case Op::kPasses:
      return passes(step.predicate, value);
  }
  return false;
}

// What a plain, strided tensor must be like.
struct TensorCheck {
  int source;
  bool requires_grad, any_size;
  caffe2::TypeMeta dtype;
  c10::Device device;
  PyTypeObject* type;
  c10::DispatchKeySet keys;  // they tell layouts, wrappers, inference tensors and the neg and conj bits apart
  c10::SmallVector<std::pair<int64_t, int64_t>, 3> dimensions;  // size and stride

  TensorCheck(int source, PyTypeObject* type, const c10::TensorImpl* like, bool any_size)
      : source(source),
        requires_grad(like->requires_grad()),
        any_size(any_size),
        dtype(like->dtype()),
        device(like->device()),
        type(type),
        keys(like->key_set()) {
    for (int64_t dim = 0; dim < like->dim(); ++dim) dimensions.emplace_back(like->sizes()[dim], like->strides()[dim]);
  }

  [[gnu::always_inline]] bool holds(PyObject* object) const {
    if (Py_TYPE(object) != type || has_own_methods(object)) return false;
    const c10::TensorImpl* tensor = impl_of(object);
    if (tensor->key_set() != keys || tensor->dtype() != dtype || tensor->device() != device) return false;
    const auto sizes = tensor->sizes(), strides = tensor->strides();
    if (sizes.size() != dimensions.size()) return false;
    int64_t difference = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      difference |= (sizes[dim] ^ dimensions[dim].first) | (strides[dim] ^ dimensions[dim].second);
    }
    return (!difference || any_size) && tensor->requires_grad() == requires_grad;
  }
};

// Tests that some registers hold objects that differ from each other, and from those that were known beforehand.
class DistinctCheck {
 public:
  explicit DistinctCheck(size_t count) : table_(std::bit_ceil(4 * count)) {}

  std::vector<int> sources;

  void add_known(PyObject* object) { *slot_for(object) = object; }

  bool holds(const Registers& registers) {
    if (sources.size() == 1) return !*slot_for(registers[sources[0]]);
    taken_.clear();
    for (const int source : sources) {
      PyObject** slot = slot_for(registers[source]);
      if (*slot) break;
      *slot = registers[source];
      taken_.push_back(slot);
    }
    for (PyObject** slot : taken_) *slot = nullptr;
    return taken_.size() == sources.size();
  }

 private:
  PyObject** slot_for(PyObject* object) {
    for (size_t at = reinterpret_cast<uintptr_t>(object) * 0x9E3779B97F4A7C15u >> 36;; ++at) {
      PyObject** slot = &table_[at & (table_.size() - 1)];
      if (!*slot || *slot == object) return slot;
    }
  }

  std::vector<PyObject*> table_;
  std::vector<PyObject**> taken_;
};

// Registers 0 and 1 hold `args` and `kwargs`, and the next ones hold `given`.
struct GuardProgram {
  std::vector<PyObject*> given;  // borrowed
  std::vector<GuardStep> steps;
  std::vector<TensorCheck> tensors;
  std::vector<DistinctCheck> groups;
  std::vector<int> results;
  size_t register_count = 2;

  bool run(PyObject* args, PyObject* kwargs, Registers& registers) {
    registers.make_room(register_count);
    registers.push(Py_NewRef(args));
    registers.push(Py_NewRef(kwargs));
    for (PyObject* value : given) registers.push(Py_NewRef(value));
    for (const GuardStep& step : steps) {
      if (!fastexec::run(step, registers)) return false;
    }
    for (const TensorCheck& check : tensors) {
      if (!check.holds(registers[check.source])) return false;
    }
    for (DistinctCheck& group : groups) {
      if (!group.holds(registers)) return false;
    }
    return true;
  }
};

}  // namespace fastexec
