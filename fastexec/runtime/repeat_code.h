// The code of a Repeat, as entry/repeat/code.py writes it and explains it. All Python objects in it are borrowed.

#pragma once

#include "tape.h"

namespace fastexec::repeat {

// In the order of `Op` in code.py.
enum class Op {
  kMove,
  kCall,
  kCompute,
  kSubscript,
  kItem,
  kGrad,
  kDetach,
  kRequireGrad,
  kSpend,
  kTuple,
  kList,
  kUnpack,
  kNext,
  kRun,
  kAppend,
  kWrite,
  kSetGrad,
  kTypeIs,
  kIs,
  kIsNot,
  kEquals,
  kIsNumber,
  kTruthIs,
  kTensorIs,
  kDistinct,
};

// The number in a field of a description, which must be below `count`.
inline int number_in(py::handle description, const char* field, size_t count) {
  const int number = description.attr(field).cast<int>();
  require(number >= 0 && size_t(number) < count, "the ", field, " of a Repeat is out of range");
  return number;
}

inline std::vector<int> registers_in(py::handle description, const char* field, int count) {
  auto registers = description.attr(field).cast<std::vector<int>>();
  for (const int each : registers) require(each >= 0 && each < count, "a register of a Repeat is out of range");
  return registers;
}

inline PyObject* field_of(py::handle description, const char* field) {
  return py::object(description.attr(field)).ptr();
}

// The first count of a cell, which is an array that is never resized.
inline int64_t* cell_in(py::handle description, const char* field, py::ssize_t counts) {
  const py::buffer_info cell = description.attr(field).cast<py::buffer>().request(/*writable=*/true);
  require(cell.itemsize == sizeof(int64_t) && cell.size >= counts, "a cell of a Repeat is too short");
  return static_cast<int64_t*>(cell.ptr);
}

// A program with its registers, as `Body` in entry/repeat/code.py describes it. Its objects are borrowed.
struct Body {
  TorchProgram *program, *counted;
  std::vector<int> operands;    // the registers of its inputs, then of its outputs
  std::vector<char> is_steady;  // for each input, whether it is the same in each trip
  std::vector<int> only_saved;  // the outputs that only a backward pass reads
  bool is_hoisted;
  std::vector<std::shared_ptr<const Derivative>> derivatives;
  PyObject* otherwise;

  explicit Body(py::handle description)
      : program(&description.attr("program").cast<TorchProgram&>()),
        counted(description.attr("counted").cast<TorchProgram*>()),
        operands(description.attr("operands").cast<std::vector<int>>()),
        only_saved(description.attr("only_saved").cast<std::vector<int>>()),
        is_hoisted(description.attr("is_hoisted").cast<bool>()),
        otherwise(py::object(description.attr("otherwise")).ptr()) {
    for (const py::handle each : description.attr("is_steady")) is_steady.push_back(each.cast<bool>());
    for (const py::handle each : description.attr("derivatives")) {
      derivatives.push_back(std::make_shared<const Derivative>(each));
    }
    require(is_steady.size() == program->inputs.size() && operands.size() == is_steady.size() + program->outputs.size(),
            "a program has other operands");
  }
};

struct Operation {
  Op op;
  int out, first, last;  // registers: of its result, and of its first and its last operand
  int number;
  std::vector<int> operands;
  PyObject *object, *harmless_errors;

  Operation(py::handle description, int registers)
      : op(Op(number_in(description, "op", int(Op::kDistinct) + 1))),
        out(number_in(description, "out", registers)),
        number(kNone),
        operands(registers_in(description, "operands", registers)),
        object(field_of(description, "object")),
        harmless_errors(field_of(description, "harmless_errors")) {
    first = operands.empty() ? 0 : operands.front(), last = operands.empty() ? 0 : operands.back();
    const py::object setting = description.attr("setting");
    if (!py::isinstance<py::str>(setting)) {
      number = setting.cast<int>();
      return;
    }
    const auto name =
        std::find(std::begin(arithmetic::kNames), std::end(arithmetic::kNames), setting.cast<std::string>());
    if (name != std::end(arithmetic::kNames)) number = name - std::begin(arithmetic::kNames);
  }
};

struct Path {
  std::vector<Operation> operations;
  int next;  // a station
  // These are for the path of an entry.
  int number;
  PyObject *guards, *fetch;
  std::vector<int> fetched;
  int64_t* calls = nullptr;
};

struct Station {
  std::vector<Path> paths;
  bool is_segment;
  std::vector<int> arguments;  // of the segment
  PyObject* stop;
  std::vector<int> stored, stack;  // the registers of the state with which it stops
};

struct Code {
  // How many paths of entries have been taken, how many have been armed, and how many have failed a check.
  struct Counts {
    int64_t taken, armed, wrong_turns;
  };

  int registers, entries = 0, tensor_tests = 0, view_operations = 0;
  std::vector<std::pair<int, PyObject*>> constants;
  std::vector<Body> bodies;
  std::vector<Station> stations;
  PyObject* single_trip;
  Counts* counts;

  explicit Code(py::handle description)
      : registers(description.attr("registers").cast<int>()),
        single_trip(field_of(description, "single_trip")),
        counts(reinterpret_cast<Counts*>(cell_in(description, "counts", 3))) {
    for (const py::handle each : description.attr("constants")) {
      constants.emplace_back(number_in(each, "register", registers), field_of(each, "value"));
    }
    for (const py::handle each : description.attr("bodies")) {
      registers_in(each, "operands", registers);
      bodies.emplace_back(each);
    }
    const py::tuple described = description.attr("stations");
    for (const py::handle each : described) {
      Station& station = stations.emplace_back(Station{{},
                                                       each.attr("is_segment").cast<bool>(),
                                                       registers_in(each, "arguments", registers),
                                                       field_of(each, "stop"),
                                                       registers_in(each, "stored", registers),
                                                       registers_in(each, "stack", registers)});
      for (const py::handle path : each.attr("paths")) station.paths.push_back(read_path(path, described.size()));
    }
    require(!stations.empty(), "a Repeat has no stations");
  }

 private:
  Path read_path(py::handle description, size_t station_count) {
    Path path{{},
              number_in(description, "next", station_count),
              entries++,
              field_of(description, "guards"),
              field_of(description, "fetch"),
              registers_in(description, "fetched", registers)};
    if (path.guards != Py_None) path.calls = cell_in(description, "calls", 1);
    for (const py::handle each : description.attr("operations")) {
      Operation& added = path.operations.emplace_back(each, registers);
      if (added.op == Op::kTensorIs) added.number = tensor_tests++;
      if (added.op == Op::kSubscript || added.op == Op::kItem || added.op == Op::kNext)
        added.number = view_operations++;
      if (added.op == Op::kRun) number_in(each, "setting", bodies.size());
    }
    return path;
  }
};

}  // namespace fastexec::repeat
