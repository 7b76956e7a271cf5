// What a call that passed its guards proves about the next.
//
// Most steps read the same objects each time. A memo lists the words of memory that those steps depended on: versions
// of dicts, types, slots and lengths. While the words stay, the steps would pass again and fetch the same objects, so
// only the rest of the program runs. A memo owns none of the user's objects. Its words are in the order of the steps,
// so those before a word prove that the object in which it lies is alive, and has that layout.

#pragma once

#include "steps.h"
// Python.h must come first.
#include <structmember.h>

#include <string_view>
#include <unordered_set>

#include "versions.h"

namespace fastexec {

struct Memo {
  struct Word {
    const void* address;
    uintptr_t value;
  };
  // For a dict whose other items keep changing. It comes after `words_before` words.
  struct Item {
    size_t words_before;
    PyObject* dict;
    const GuardStep* step;
    PyObject* value;  // null if the key is absent
  };

  // An argument that has been the same object each time, such as a model.
  struct Argument {
    const GuardStep* step;
    PyObject* value;
  };

  std::vector<Argument> arguments;  // they come before all words
  std::vector<Word> words;
  std::vector<Item> items;
  std::vector<Version> versions;
  std::vector<Owned> held;  // classes and immutable values, so that no other object takes their address
  GuardProgram rest;

  static uintptr_t read(const void* address) {
    uintptr_t value;
    std::memcpy(&value, address, sizeof(value));
    return value;
  }

  static bool are_unchanged(const Word* word, const Word* end) {
#pragma GCC unroll 4
    for (; word != end; ++word) {
      if (read(word->address) != word->value) [[unlikely]]
        return false;
    }
    return true;
  }

  // Runs no Python.
  bool holds(PyObject* args) const {
    for (const Argument& argument : arguments) {
      PyObject** slot = slot_of_item(args, *argument.step);
      if (!slot || *slot != argument.value) return false;
    }
    const Word* next = words.data();
    for (const Item& item : items) {
      const Word* end = words.data() + item.words_before;
      if (!are_unchanged(next, end) || stored_item(item.dict, *item.step) != item.value) return false;
      next = end;
    }
    return are_unchanged(next, words.data() + words.size());
  }
};

// How often what a step reads has changed soon after a memo was made.
struct History {
  static constexpr int kStopTrustingVersion = 2, kStopRemembering = 5;
  uintptr_t digest = 0;
  int changes = 0;
};

// Runs no Python. The program's own run may have, so each remembered step is confirmed against `values`.
class MemoWriter {
 public:
  MemoWriter(const GuardProgram& program, const Registers& values)
      : program_(program), values_(values), places_(program.register_count) {}

  std::unique_ptr<Memo> write(std::vector<History>& histories, bool counts_changes) {
    std::vector<std::pair<const GuardStep*, int>> left;
    int next_register = 2;
    for (size_t at = 0; at < program_.steps.size(); ++at) {
      const GuardStep& step = program_.steps[at];
      const int target = step.fetches() ? next_register++ : -1;
      History& history = histories[at];
      digest_ = target < 0 ? 1 : reinterpret_cast<uintptr_t>(values_[target]);
      trusts_version_ = history.changes < History::kStopTrustingVersion;
      const auto is_proved = [&](int operand) { return places_[operand].is_proved; };
      if (history.changes < History::kStopRemembering &&
          (std::ranges::all_of(step.operands, is_proved) ? remember(step, target) : remember_argument(step, target))) {
        if (target >= 0) places_[target].is_proved = true;
        history.changes += counts_changes && history.digest && history.digest != digest_;
        history.digest = digest_;
      } else {
        left.emplace_back(&step, target);
      }
    }
    write_rest(left);
    return std::move(memo_);
  }

 private:
  struct Place {
    bool is_proved = false;   // the words so far prove which address it holds
    bool is_certain = false;  // and that no other object has taken that address
    int renumbered = -1;
  };

  void note(const void* address) {
    digest_ = digest_ * 0x9E3779B97F4A7C15u + Memo::read(address);
    if (noted_.insert(address).second) memo_->words.push_back({address, Memo::read(address)});
  }

  void hold(PyObject* object) {
    if (held_.insert(object).second) memo_->held.emplace_back(Py_NewRef(object));
  }

  void note_type(int source) {
    hold(reinterpret_cast<PyObject*>(Py_TYPE(values_[source])));
    note(&values_[source]->ob_type);
  }

  // Assigning to `__class__` keeps an object's layout.
  void note_layout(int source) {
    if (!places_[source].is_certain) note_type(source);
  }

  bool note_version(int source) {
    Version version = trusts_version_ ? version_of(values_[source]) : nullptr;
    if (!version) return false;
    note_layout(source);
    note(version.get());
    if (version.use_count()) memo_->versions.push_back(std::move(version));
    return true;
  }

  bool is_frozen(int source) const { return places_[source].is_certain && PyTuple_Check(values_[source]); }

  static bool compares_without_python(PyObject* key) {
    return PyUnicode_CheckExact(key) || PyLong_CheckExact(key) || is_plain_tensor(key) ||
           Py_TYPE(key)->tp_richcompare == PyBaseObject_Type.tp_richcompare;
  }

  bool remember_key(const GuardStep& step, int target) {
    const int source = step.operands[0];
    PyObject *dict = values_[source], *value = target < 0 ? nullptr : values_[target];
    if (!PyDict_Check(dict) || !compares_without_python(step.object) || stored_item(dict, step) != value) return false;
    if (note_version(source)) {
      if (value) places_[target].is_certain = true;
    } else {
      note_layout(source);
      memo_->items.push_back({memo_->words.size(), dict, &step, value});
    }
    return true;
  }

  bool remember_index(const GuardStep& step, int target) {
    const int source = step.operands[0];
    PyObject *sequence = values_[source], **slot = slot_of_item(sequence, step);
    if (!slot || *slot != values_[target]) return false;
    if (is_frozen(source)) return places_[target].is_certain = true;
    note_layout(source);
    note(&reinterpret_cast<PyVarObject*>(sequence)->ob_size);
    if (PyList_Check(sequence)) note(&reinterpret_cast<PyListObject*>(sequence)->ob_item);
    note(slot);
    return true;
  }

  static PyObject** slot_of_attribute(PyObject* owner, PyObject* name) {
    const auto is_named = [&](const char* text) { return PyUnicode_CompareWithASCIIString(name, text) == 0; };
    if (PyCell_Check(owner) && is_named("cell_contents")) return &reinterpret_cast<PyCellObject*>(owner)->ob_ref;
    if (auto* function = reinterpret_cast<PyFunctionObject*>(owner); PyFunction_Check(owner)) {
      if (is_named("__code__")) return &function->func_code;
      if (is_named("__defaults__")) return &function->func_defaults;
      if (is_named("__kwdefaults__")) return &function->func_kwdefaults;
    }
    if (PyType_Check(owner) && is_named("__mro__")) return &reinterpret_cast<PyTypeObject*>(owner)->tp_mro;
    // That a class still has this descriptor is a guard of its own.
    PyObject* found = _PyType_Lookup(Py_TYPE(owner), name);
    if (!found || !Py_IS_TYPE(found, &PyMemberDescr_Type) || !PyObject_TypeCheck(owner, PyDescr_TYPE(found))) {
      return nullptr;
    }
    const PyMemberDef* member = reinterpret_cast<PyMemberDescrObject*>(found)->d_member;
    if (member->type != T_OBJECT && member->type != T_OBJECT_EX) return nullptr;
    return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner) + member->offset);
  }

  bool remember_slot(int source, PyObject** slot, int target) {
    if (!slot || (*slot ? *slot : Py_None) != values_[target]) return false;
    note_layout(source);
    note(slot);
    return true;
  }

  bool remember_length(const GuardStep& step) {
    const int source = step.operands[0];
    PyObject* value = values_[source];
    if (!(PyDict_Check(value) || is_sequence(value)) || length_of(value) != step.number) return false;
    if (is_frozen(source)) return true;
    note_layout(source);
    note(PyDict_Check(value) ? &reinterpret_cast<PyDictObject*>(value)->ma_used
                             : &reinterpret_cast<PyVarObject*>(value)->ob_size);
    return true;
  }

  // Python itself caches whether a class belongs to an ABC until some class is registered, which it counts.
  bool remember_abc_check(const GuardStep& step) {
    struct AbcState {
      PyTypeObject* data_type;
      unsigned long long registrations;
    };
    if (!PyCFunction_Check(step.object)) return false;
    const std::string_view name = reinterpret_cast<PyCFunctionObject*>(step.object)->m_ml->ml_name;
    PyObject* module = PyCFunction_GET_SELF(step.object);
    if (name != "_abc_subclasscheck" || !module || !PyModule_Check(module)) return false;
    const PyModuleDef* definition = PyModule_GetDef(module);
    if (!definition || definition->m_size != sizeof(AbcState)) return false;
    if (!std::ranges::all_of(step.operands, [&](int operand) { return places_[operand].is_certain; })) return false;
    note(&static_cast<const AbcState*>(PyModule_GetState(module))->registrations);
    return true;
  }

  // Tensors, numbers and built-in containers are new in most calls, and few guards start from them.
  bool remember_argument(const GuardStep& step, int target) {
    if (step.op != Op::kItem || step.operands[0] != 0 || !is_indexed(values_[0], step)) return false;
    PyObject* value = values_[target];
    const bool is_instance = PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE) && !is_plain_tensor(value);
    if (!is_instance && !PyCell_Check(value) && !PyFunction_Check(value) && !PyMethod_Check(value)) return false;
    memo_->arguments.push_back({&step, value});
    return true;
  }

  bool remember(const GuardStep& step, int target) {
    const int source = step.operands.empty() ? -1 : step.operands[0];
    PyObject* value = source < 0 ? nullptr : values_[source];
    switch (step.op) {
      case Op::kConstant:
        return places_[target].is_certain = true;
      case Op::kItem:
        return is_indexed(value, step) ? remember_index(step, target) : remember_key(step, target);
      case Op::kGrad:
      case Op::kAttribute:
        return remember_slot(source, slot_of_attribute(value, step.object), target);
      case Op::kInstanceDict:
        return remember_slot(source, _PyObject_GetDictPtr(value), target);
      case Op::kEquals:
        hold(value);
        [[fallthrough]];
      case Op::kIs:
        return places_[source].is_certain = true;
      case Op::kTypeIs:
        if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != step.object) return false;
        note_layout(source);
        if (!PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_IMMUTABLETYPE) || PyModule_Check(value)) note_type(source);
        return true;
      case Op::kSame:
        return true;
      case Op::kLength:
        return remember_length(step);
      case Op::kLacks:
        return remember_key(step, -1);
      case Op::kKeys:
        return surely_has_keys(value, step.object) && note_version(source);
      case Op::kCall:
        return remember_abc_check(step);
      case Op::kPasses:
        break;
    }
    return false;
  }

  void write_rest(const std::vector<std::pair<const GuardStep*, int>>& left) {
    GuardProgram& rest = memo_->rest;
    places_[0].renumbered = 0;
    places_[1].renumbered = 1;
    const auto give = [&](int source) {
      if (!places_[source].is_proved || places_[source].renumbered >= 0) return;
      places_[source].renumbered = rest.register_count++;
      rest.given.push_back(values_[source]);
    };
    for (const auto& [step, target] : left) std::ranges::for_each(step->operands, give);
    for (const TensorCheck& check : program_.tensors) give(check.source);
    std::ranges::for_each(program_.results, give);

    for (const auto& [step, target] : left) {
      for (int& operand : rest.steps.emplace_back(*step).operands) operand = places_[operand].renumbered;
      if (target >= 0) places_[target].renumbered = rest.register_count++;
    }
    for (const TensorCheck& check : program_.tensors) {
      rest.tensors.emplace_back(check).source = places_[check.source].renumbered;
    }
    for (const DistinctCheck& whole : program_.groups) {
      DistinctCheck group(whole.sources.size());
      for (const int source : whole.sources) {
        places_[source].is_proved ? group.add_known(values_[source])
                                  : group.sources.push_back(places_[source].renumbered);
      }
      if (!group.sources.empty()) rest.groups.push_back(std::move(group));
    }
    for (const int source : program_.results) rest.results.push_back(places_[source].renumbered);
  }

  const GuardProgram& program_;
  const Registers& values_;
  std::vector<Place> places_;
  std::unique_ptr<Memo> memo_ = std::make_unique<Memo>();
  std::unordered_set<const void*> noted_, held_;
  uintptr_t digest_ = 0;
  bool trusts_version_ = true;
};

}  // namespace fastexec
