// The module fastexec_runtime. Its other parts are headers, since each file would spend long on torch's.

#include <pybind11/stl.h>

#include "call.h"
#include "leaves.h"
#include "repeat.h"

namespace fastexec {
namespace {

enum Mode { kChecked, kTrusted, kConsuming };

// `parts` is (a capsule of the Program, the Program's owner, otherwise, single). As a tuple, the collector sees into
// it.
template <Mode mode>
PyObject* call_program(PyObject* parts, PyObject* const* arguments, Py_ssize_t count) {
  TorchProgram& program = *static_cast<TorchProgram*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(parts, 0), nullptr));
  Inputs inputs(arguments, count);
  if (mode == kConsuming) {
    if (count != 1 || !PyList_CheckExact(arguments[0])) return PyErr_Format(PyExc_TypeError, "expected a list");
    inputs = Inputs(PySequence_Fast_ITEMS(arguments[0]), PyList_GET_SIZE(arguments[0]));
  }
  if (inputs.size() != program.inputs.size()) {
    return PyErr_Format(PyExc_TypeError, "expected %zu inputs, got %zu", program.inputs.size(), inputs.size());
  }
  const char* refusal = "its sizes are not among those that it was recorded for";
  HANDLE_TH_ERRORS
  if (const auto plan = plan_for(program, inputs)) {
    Call call(program, *plan, inputs);
    if (!(refusal = call.admit(mode == kTrusted, mode == kConsuming))) {
      if (mode == kConsuming) PyList_SetSlice(arguments[0], 0, inputs.size(), nullptr);
      try {
        const Stopwatch watch(program.samples, program.calls);
        PyObject* results = call.run(PyTuple_GET_ITEM(parts, 3) == Py_True);
        program.calls += results != nullptr;
        return results;
      } catch (const Misprediction&) {
        if (!call.can_start_over()) throw;
        refusal = "an operator returns other sizes than on fake tensors";
      }
    }
  }
  END_HANDLE_TH_ERRORS
  const Owned given(PyTuple_New(inputs.size()));
  if (!given) return nullptr;
  for (size_t at = 0; at < inputs.size(); ++at) PyTuple_SET_ITEM(given.get(), at, Py_NewRef(inputs[at]));
  return PyObject_CallFunction(PyTuple_GET_ITEM(parts, 2), "sO", refusal, given.get());
}

template <Mode mode>
py::object bind(const py::tuple& parts) {
  static PyMethodDef method = {"program", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_program<mode>)),
                               METH_FASTCALL, nullptr};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, parts.ptr()));
}

// The operators that the latest plan leaves to the dispatcher, by their places among the instructions.
std::vector<int> dispatched(const TorchProgram& program) {
  std::vector<int> places;
  for (size_t at = 0; at < program.instructions.size(); ++at) {
    const auto* kernel = std::get_if<KernelCall>(&program.instructions[at].what);
    const bool is_declined = kernel && program.latest && !program.latest->kernels[kernel->signature];
    if (is_declined || std::holds_alternative<AtenCall>(program.instructions[at].what)) places.push_back(at);
  }
  return places;
}

}  // namespace
}  // namespace fastexec

PYBIND11_MODULE(fastexec_runtime, module) {
  using namespace fastexec;
  const py::module errors = py::module::import("fastexec.errors");
  mismatch_class = py::object(errors.attr("Mismatch")).release().ptr();
  restart_class = py::object(errors.attr("Restart")).release().ptr();
  if (PyModule_AddFunctions(module.ptr(), leaf_functions) < 0) throw py::error_already_set();
  module.def("new_repeat", repeat::new_repeat);
  define_rows(module);
  py::class_<TorchProgram>(module, "Program", py::module_local())
      .def(py::init([](const py::dict& data, const std::string& kernels, std::vector<at::Generator> generators) {
        const c10::InferenceMode ordinary_constants(false);
        TorchProgram program;
        program.generators = std::move(generators);
        TorchLoader(program, kernels).load(PythonData{data});
        for (const at::Generator& each : device_generators_of(program)) program.generators.push_back(each);
        if (program.symbols.empty()) plan_for(program, {});
        return program;
      }))
      .def_readonly("calls", &TorchProgram::calls)
      .def_property_readonly(
          "samples", [](const TorchProgram& self) { return std::pair(self.samples.count, self.samples.nanoseconds); })
      .def("dispatched", dispatched)
      .def("bind", [](const py::object& self, const py::object& otherwise, bool single) {
        TorchProgram& program = self.cast<TorchProgram&>();
        if (single && program.outputs.size() != 1) throw py::value_error("single needs a program with one output");
        const py::tuple parts = py::make_tuple(py::capsule(&program), self, otherwise, single);
        return py::make_tuple(bind<kChecked>(parts), bind<kTrusted>(parts), bind<kConsuming>(parts));
      });
}
