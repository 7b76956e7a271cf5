// The values in the registers of a Repeat. Numbers and new tensors get a Python object only when Python needs one.

#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "frame.h"
#include "tensor.h"

namespace fastexec::repeat {

// Takes over a new reference from Python's C API, or throws the error that came in its place.
inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A tensor that a program has made. Until Python sees it, a later trip may use its memory again.
struct Made {
  at::Tensor tensor;
  py::object object = {};  // set once Python has seen it
  int on_tape = kNone;     // its place among the tape's values, while it waits for its autograd node
  int references = 0;
  // Tensors with the same `layout`, unless it is kNone, have all the same facts, and `memory` is their buffer.
  int layout = kNone;
  char* memory = nullptr;

  // Python may change a tensor that it has seen.
  int known_layout() const { return object ? kNone : layout; }

  // Whether only one value holds it, so that nobody would see it change.
  bool is_unused() const { return references == 1 && !object && tensor.use_count() == 1; }
};

// What a register holds. All of its methods need the GIL.
class Value {
 public:
  enum Kind { kObject, kInt, kFloat, kBool, kMade };

  struct Number {
    Kind kind;
    Index bits;

    Number(bool truth) : kind(kBool), bits(truth) {}
    Number(Index integer) : kind(kInt), bits(integer) {}
    Number(double real) : kind(kFloat), bits(c10::bit_cast<Index>(real)) {}
  };

  Value() = default;
  explicit Value(Number number) : kind_(number.kind), bits_(number.bits) {}
  explicit Value(at::Tensor tensor) : kind_(kMade), bits_(reinterpret_cast<Index>(new Made{std::move(tensor)})) {
    ++made()->references;
  }
  explicit Value(py::handle object) : object_(Py_NewRef(object.ptr())) {
    int overflow = 0;
    if (PyFloat_CheckExact(object_)) {
      kind_ = kFloat, bits_ = c10::bit_cast<Index>(PyFloat_AS_DOUBLE(object_));
    } else if (PyBool_Check(object_)) {
      kind_ = kBool, bits_ = object_ == Py_True;
    } else if (PyLong_CheckExact(object_)) {
      bits_ = PyLong_AsLongLongAndOverflow(object_, &overflow);
      kind_ = overflow ? kObject : kInt;
    }
  }

  Value(const Value& other) : kind_(other.kind_), bits_(other.bits_), object_(other.object_) { retain(); }
  [[gnu::always_inline]] Value& operator=(const Value& other) {
    other.retain();
    return replace(other.kind_, other.bits_, other.object_);
  }
  [[gnu::always_inline]] Value& operator=(Number number) { return replace(number.kind, number.bits, nullptr); }
  ~Value() { release(kind_, bits_, object_); }

  Kind kind() const { return kind_; }
  bool is_number() const { return kind_ != kObject && kind_ != kMade; }
  Index bits() const { return bits_; }
  double real() const { return kind_ == kFloat ? c10::bit_cast<double>(bits_) : double(bits_); }
  Made* made() const { return kind_ == kMade ? reinterpret_cast<Made*>(bits_) : nullptr; }

  // The Python object that it has by now, or null.
  PyObject* object() const {
    if (kind_ == kBool) return bits_ ? Py_True : Py_False;
    return kind_ == kMade ? made()->object.ptr() : object_;
  }

  // Equal for two values if they are one object. A number that has no object is like no other value.
  const void* identity() const {
    if (PyObject* found = object()) return found;
    return kind_ == kMade ? static_cast<const void*>(made()) : this;
  }

  PyTypeObject* type() const {
    if (kind_ == kMade) return reinterpret_cast<PyTypeObject*>(THPVariableClass);
    if (kind_ == kObject) return object_ ? Py_TYPE(object_) : nullptr;
    return kind_ == kInt ? &PyLong_Type : kind_ == kFloat ? &PyFloat_Type : &PyBool_Type;
  }

  // Null unless it is a plain tensor.
  const at::Tensor* tensor() const {
    if (kind_ == kMade) return &made()->tensor;
    return object_ && is_plain_tensor(object_) ? &THPVariable_Unpack(object_) : nullptr;
  }

  // Gives it a Python object, and returns that, borrowed. For a tensor that is on a tape, call `Tape::show` instead.
  PyObject* box() {
    if (PyObject* found = object()) return found;
    if (kind_ == kMade) return (made()->object = owned(THPVariable_Wrap(made()->tensor))).ptr();
    if (kind_ == kObject) return Py_None;
    return object_ = owned(kind_ == kInt ? PyLong_FromLongLong(bits_) : PyFloat_FromDouble(real())).release().ptr();
  }

 private:
  [[gnu::always_inline]] void retain() const {
    Py_XINCREF(object_);
    if (kind_ == kMade) ++made()->references;
  }

  [[gnu::noinline]] static void destroy(Made* made) { delete made; }

  [[gnu::always_inline]] static void release(Kind kind, Index bits, PyObject* object) {
    Py_XDECREF(object);
    if (kind == kMade && --reinterpret_cast<Made*>(bits)->references == 0) destroy(reinterpret_cast<Made*>(bits));
  }

  [[gnu::always_inline]] Value& replace(Kind kind, Index bits, PyObject* object) {
    release(std::exchange(kind_, kind), std::exchange(bits_, bits), std::exchange(object_, object));
    return *this;
  }

  Kind kind_ = kObject;
  Index bits_ = 0;
  PyObject* object_ = nullptr;
};

// Fills a new tuple or list.
inline py::object packed(PyObject* empty, c10::ArrayRef<PyObject*> items) {
  py::object sequence = owned(empty);
  for (size_t at = 0; at < items.size(); ++at) PySequence_Fast_ITEMS(empty)[at] = Py_NewRef(items[at]);
  return sequence;
}

inline bool has_truth(const Value& value, bool truth) {
  PyObject* const object = value.made() ? nullptr : value.object();
  const bool is_plain = object && (object == Py_None || PyList_CheckExact(object) || PyTuple_CheckExact(object) ||
                                   PyDict_CheckExact(object) || PyUnicode_CheckExact(object));
  return is_plain && PyObject_IsTrue(object) == truth;
}

// Null unless it is a slice of ints and None.
inline const PySliceObject* plain_slice(const Value& key) {
  if (key.kind() != Value::kObject || key.type() != &PySlice_Type) return nullptr;
  const auto* slice = reinterpret_cast<PySliceObject*>(key.object());
  const auto is_plain = [](PyObject* part) { return part == Py_None || PyLong_CheckExact(part); };
  return is_plain(slice->start) && is_plain(slice->stop) && is_plain(slice->step) ? slice : nullptr;
}

// Whether `container[key]` runs no Python code.
inline bool is_plain_subscript(const Value& container, const Value& key) {
  const PyTypeObject* const type = container.type();
  if (!container.tensor() && type != &PyList_Type && type != &PyTuple_Type && type != &PyRange_Type) return false;
  return key.kind() == Value::kInt || plain_slice(key);
}

// Python's result for numbers without an object, or nothing if that takes Python.
[[gnu::always_inline]] inline std::optional<Value::Number> compute(int function, const Value& a, const Value& b) {
  constexpr Index kLargest = 2'000'000'000;  // no result overflows, and a float holds it
  const auto is_plain = [](const Value& each) {
    return each.kind() == Value::kFloat ||
           (each.kind() == Value::kInt && each.bits() > -kLargest && each.bits() < kLargest);
  };
  if (function == kNone || !is_plain(a) || !is_plain(b)) return std::nullopt;
  if (a.kind() == Value::kInt && b.kind() == Value::kInt) {
    return arithmetic::plainly<Value::Number>(function, a.bits(), b.bits());
  }
  const bool returns_an_operand = function == arithmetic::kMin || function == arithmetic::kMax;
  if (returns_an_operand && a.kind() != b.kind()) return std::nullopt;
  return arithmetic::plainly<Value::Number>(function, a.real(), b.real());
}

// All that a trace assumes of a tensor.
class TensorFacts {
 public:
  TensorFacts() = default;

  // Those of a value that is no plain tensor hold for nothing.
  explicit TensorFacts(const Value& value) {
    const c10::TensorImpl* tensor = dense_tensor(value);
    if (!tensor) return;
    type_ = value.type(), keys_ = tensor->key_set(), dtype_ = tensor->dtype();
    needs_grad_ = needs_grad(value, tensor);
    sizes_ = c10::DimVector(tensor->sizes()), strides_ = c10::DimVector(tensor->strides());
  }

  [[gnu::always_inline]] bool hold_for(const Value& value) {
    const int layout = value.made() ? value.made()->known_layout() : kNone;
    if (layout != kNone && layout == fitting_layout_) return true;
    if (!compare(value)) return false;
    fitting_layout_ = layout;
    return true;
  }

 private:
  bool compare(const Value& value) const {
    const c10::TensorImpl* tensor = value.type() == type_ ? dense_tensor(value) : nullptr;
    if (!tensor || tensor->key_set() != keys_ || tensor->dtype() != dtype_) return false;
    const c10::IntArrayRef sizes = tensor->sizes(), strides = tensor->strides();
    if (sizes.size() != sizes_.size() || needs_grad(value, tensor) != needs_grad_) return false;
    Index difference = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      difference |= (sizes[dim] ^ sizes_[dim]) | (strides[dim] ^ strides_[dim]);
    }
    return !difference;
  }

  static const c10::TensorImpl* dense_tensor(const Value& value) {
    const at::Tensor* tensor = value.tensor();
    if (!tensor || (!value.made() && has_own_methods(value.object()))) return nullptr;
    const c10::TensorImpl* impl = tensor->unsafeGetTensorImpl();
    return impl->key_set().has(c10::DispatchKey::CPU) && !impl->is_nested() ? impl : nullptr;
  }

  static bool needs_grad(const Value& value, const c10::TensorImpl* tensor) {
    return (value.made() && value.made()->on_tape != kNone) || tensor->requires_grad();
  }

  PyTypeObject* type_ = nullptr;
  c10::DispatchKeySet keys_;
  caffe2::TypeMeta dtype_;
  bool needs_grad_ = false;
  c10::DimVector sizes_, strides_;
  int fitting_layout_ = kNone;
};

// Where the buffer of a program's input starts, if this tensor can be that input.
inline std::optional<char*> base_of_input(const Program& program, const Plan& plan, size_t at,
                                          const c10::TensorImpl* tensor) {
  const Window& window = program.windows[program.inputs[at]];
  if (keys_of(tensor) != keys_of(window) || !tensor->has_storage()) return std::nullopt;
  if (!has_layout(plan, window, tensor)) return std::nullopt;
  const Plan::Input& input = plan.inputs[at];
  const c10::Storage& storage = tensor->unsafe_storage();
  const Index offset = tensor->storage_offset() * Index(window.type.bytes) - input.offset;
  if (!input.used.is_empty() && (offset + input.used.begin < 0 || offset + input.used.end > Index(storage.nbytes()))) {
    return std::nullopt;
  }
  return static_cast<char*>(const_cast<void*>(storage.data())) + offset;
}

inline at::Tensor new_zeros(const Plan& plan, const Window& window) {
  const Index bytes = plan.numel(window) * window.type.bytes;
  c10::Storage storage = new_storage(bytes);
  if (bytes) std::memset(storage.mutable_data(), 0, bytes);
  auto zeros = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys_of(window),
                                                    caffe2::TypeMeta::fromScalarType(dtype_of(window)));
  zeros->set_sizes_contiguous(look_up(plan, window.sizes));
  return at::Tensor(std::move(zeros));
}

inline uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

}  // namespace fastexec::repeat
