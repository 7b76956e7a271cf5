// Runs the epilogue of an entry, which guards/epilogue.py describes and native.py encodes.

#pragma once

#include "object.h"
#include "steps.h"

namespace fastexec {

class Epilogue {
 public:
  using Values = c10::ArrayRef<PyObject*>;

  // `description` is (actions, result). An action is (its kind, its function, its operands), and an operand is (its
  // kind, a constant or a position). It must outlive this.
  Epilogue(PyObject* description, size_t fetched_count) : fetched_count_(fetched_count) {
    PyObject *actions, *result;
    require(PyArg_ParseTuple(description, "OO", &actions, &result));
    for (PyObject* each : items_of(actions)) actions_.push_back(read_action(each));
    result_ = read_operand(result);
  }

  // Returns a new reference.
  PyObject* run(Values fetched, Values outputs) const {
    if (outputs.size() < output_count_) throw std::length_error("a trace returned too little");
    Registers made;
    made.make_room(actions_.size());
    const auto value_of = [&](const Operand& operand) {
      if (operand.kind == Operand::kConstant) return operand.constant;
      if (operand.kind == Operand::kMade) return made[operand.position];
      return (operand.kind == Operand::kFetched ? fetched : outputs)[operand.position];
    };
    Pointers arguments;
    for (const Action& action : actions_) {
      arguments.clear();
      for (const Operand& operand : action.operands) arguments.push_back(value_of(operand));
      require(made.push(perform(action, arguments)));
    }
    return Py_NewRef(value_of(result_));
  }

 private:
  // The kinds are in the order of native.py's.
  struct Operand {
    enum Kind { kConstant, kFetched, kOutput, kMade } kind;
    PyObject* constant;
    size_t position;
  };

  struct Action {
    enum Kind { kCall, kTuple, kList, kDict } kind;
    PyObject* function;
    std::vector<Operand> operands;
  };

  Operand read_operand(PyObject* description) {
    int kind;
    PyObject* payload;
    require(PyArg_ParseTuple(description, "iO", &kind, &payload));
    if (kind == Operand::kConstant) return {Operand::kConstant, payload, 0};
    const size_t position = PyLong_AsSize_t(payload);
    require(!PyErr_Occurred());
    if (kind == Operand::kOutput) {
      output_count_ = std::max(output_count_, position + 1);
    } else if (position >= (kind == Operand::kFetched ? fetched_count_ : actions_.size())) {
      throw std::out_of_range("an operand is out of range");
    }
    return {static_cast<Operand::Kind>(kind), nullptr, position};
  }

  Action read_action(PyObject* description) {
    int kind;
    PyObject *function, *operands;
    require(PyArg_ParseTuple(description, "iOO", &kind, &function, &operands));
    Action action{static_cast<Action::Kind>(kind), function, {}};
    for (PyObject* each : items_of(operands)) action.operands.push_back(read_operand(each));
    return action;
  }

  static PyObject* perform(const Action& action, Values arguments) {
    switch (action.kind) {
      case Action::kTuple:
        return tuple_of(arguments);
      case Action::kList: {
        PyObject* list = require(PyList_New(arguments.size()));
        for (size_t at = 0; at < arguments.size(); ++at) PyList_SET_ITEM(list, at, Py_NewRef(arguments[at]));
        return list;
      }
      case Action::kDict: {
        Owned dict(require(PyDict_New()));
        for (size_t at = 0; at + 1 < arguments.size(); at += 2) {
          require(PyDict_SetItem(dict.get(), arguments[at], arguments[at + 1]) == 0);
        }
        return dict.release();
      }
      default:
        return PyObject_Vectorcall(action.function, arguments.data(), arguments.size(), nullptr);
    }
  }

  size_t fetched_count_, output_count_ = 0;
  std::vector<Action> actions_;
  Operand result_;
};

}  // namespace fastexec
