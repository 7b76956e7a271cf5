// Reads a program from its plain data, and checks every reference in it. plan.h checks the sizes.

#pragma once

#include <ATen/ScalarOps.h>
#include <dlfcn.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>

#include <map>

#include "arithmetic.h"
#include "draws.h"
#include "program.h"

namespace fastexec {

inline at::Tensor wrapped(const c10::Scalar& number) {
  at::Tensor tensor = c10::scalar_to_tensor(number);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

class Loader {
 public:
  Loader(const std::string& kernel_library, std::vector<at::Generator> generators) {
    void* library = dlopen(kernel_library.c_str(), RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(library, dlerror());
    find_kernel_ = reinterpret_cast<decltype(find_kernel_)>(dlsym(library, "fastexec_find_kernel"));
    TORCH_CHECK(find_kernel_, kernel_library, " has no kernels");
    program_.generators = std::move(generators);
  }

  Program load(const py::dict& data) && {
    const size_t input_count = py::len(data["inputs"]);
    for (const py::handle row : data["sizes"]) add_expression(Row{row}, input_count);
    program_.conditions = sizes(data["conditions"]);
    for (const py::handle row : data["buffers"]) add_buffer(Row{row});
    for (const py::handle row : data["windows"]) add_window(Row{row});
    program_.inputs = windows(data["inputs"]);
    program_.outputs = windows(data["outputs"]);
    for (int input = input_count - 1; input >= 0; --input) buffer_of(program_.inputs[input]).input = input;
    for (const py::handle row : data["instructions"]) add_instruction(Row{row});
    keep_for_undoing();
    for (const WindowId output : program_.outputs) {
      Buffer& buffer = buffer_of(output);
      TORCH_CHECK(buffer.input == kNone && !buffer.constant.defined(), "an output is not made by the program");
      const bool is_shared = std::exchange(buffer.is_output, true);
      if (is_shared || buffer.only_window != output || program_.windows[output].is_number) buffer.only_window = kNone;
    }
    return std::move(program_);
  }

 private:
  struct Row {
    py::handle list;

    py::handle operator[](Py_ssize_t at) const {
      TORCH_CHECK(PyList_Check(list.ptr()) && at < PyList_GET_SIZE(list.ptr()), "a row is too short");
      return PyList_GET_ITEM(list.ptr(), at);
    }
    std::string_view text(Py_ssize_t at) const { return (*this)[at].cast<std::string_view>(); }
  };

  static int position(py::handle id, size_t count) {
    const auto at = id.cast<Index>();
    TORCH_CHECK(at >= 0 && at < static_cast<Index>(count), "a reference is out of range");
    return at;
  }

  static int position(std::string_view name, c10::ArrayRef<std::string_view> names) {
    const auto found = std::find(names.begin(), names.end(), name);
    TORCH_CHECK(found != names.end(), name, " is unknown");
    return found - names.begin();
  }

  static std::vector<int> positions(py::handle ids, size_t count) {
    std::vector<int> all;
    for (const py::handle id : ids) all.push_back(position(id, count));
    return all;
  }

  SizeId size(py::handle id) const { return position(id, program_.expressions.size()); }
  WindowId window(py::handle id) const { return position(id, program_.windows.size()); }
  std::vector<SizeId> sizes(py::handle ids) const { return positions(ids, program_.expressions.size()); }
  std::vector<WindowId> windows(py::handle ids) const { return positions(ids, program_.windows.size()); }
  Buffer& buffer_of(WindowId id) { return program_.buffers[program_.windows[id].buffer]; }

  WindowId number(py::handle id) const {
    const Window& found = program_.windows[window(id)];
    TORCH_CHECK(!found.is_lazy(), "a number is read from a lazy window");
    const auto is_one = [&](SizeId size) {
      return program_.expressions[size].kind == Expression::kConstant && program_.expressions[size].first == 1;
    };
    TORCH_CHECK(std::all_of(found.sizes.begin(), found.sizes.end(), is_one), "a number has not one element");
    return window(id);
  }

  // A dtype, a layout or a memory format, as the dispatcher takes it.
  c10::IValue torch_constant(py::handle name) const {
    const py::object found = torch_.attr(name);
    if (THPDtype_Check(found.ptr())) return reinterpret_cast<THPDtype*>(found.ptr())->scalar_type;
    if (THPLayout_Check(found.ptr())) return reinterpret_cast<THPLayout*>(found.ptr())->layout;
    TORCH_CHECK(THPMemoryFormat_Check(found.ptr()), "a constant of torch is unknown");
    return reinterpret_cast<THPMemoryFormat*>(found.ptr())->memory_format;
  }

  void add_expression(Row row, size_t input_count) {
    constexpr std::string_view names[] = {"constant", "+",  "*", "//",   "%",      "max",
                                          "min",      "==", "<", "size", "stride", "number"};
    Expression expression{static_cast<Expression::Kind>(position(row.text(0), names)), row[1].cast<Index>(), 0};
    if (expression.kind >= Expression::kSize) {
      expression = {expression.kind, position(row[1], input_count), position(row[2], 64)};
      program_.symbols.push_back(program_.expressions.size());
    } else if (expression.kind != Expression::kConstant) {
      expression = {expression.kind, size(row[1]), size(row[2])};
    }
    program_.expressions.push_back(expression);
  }

  void add_buffer(Row row) {
    Buffer& buffer = program_.buffers.emplace_back();
    buffer.nbytes = size(row[0]);
    if (row[1].is_none()) return;
    const auto bytes = py::module::import("base64").attr("b64decode")(row[1]).cast<std::string>();
    buffer.constant = at::detail::empty_cpu({static_cast<Index>(bytes.size())}, c10::kByte);
    std::copy(bytes.begin(), bytes.end(), static_cast<char*>(buffer.constant.data_ptr()));
  }

  void add_window(Row row) {
    c10::DispatchKeySet keys(c10::DispatchKey::CPU);
    if (row[6].cast<bool>()) keys = keys.add(c10::DispatchKey::Conjugate);
    if (row[7].cast<bool>()) keys = keys.add(c10::DispatchKey::Negative);
    const Window& added = program_.windows.emplace_back(
        Window{position(row[0], program_.buffers.size()), torch_constant(row[1]).toScalarType(), row[2].cast<bool>(),
               size(row[3]), sizes(row[4]), sizes(row[5]), keys});
    TORCH_CHECK(added.sizes.size() == added.strides.size() && !(added.is_number && !added.sizes.empty()), "bad window");
  }

  Argument argument(Row row, std::vector<WindowId>& operands) {
    const std::string_view kind = row.text(0);
    Argument read;
    if (kind == "tensor" || kind == "number") {
      read.kind = kind == "tensor" ? Argument::kTensor : Argument::kNumber;
      operands.push_back(read.id = kind == "tensor" ? window(row[1]) : number(row[1]));
    } else if (kind == "int") {
      const Expression& expression = program_.expressions[read.id = size(row[1])];
      read.constant = expression.first;
      read.kind = expression.kind == Expression::kConstant ? Argument::kConstant : Argument::kSize;
    } else if (kind == "wrapped") {
      read.items.push_back(argument(Row{row[1]}, operands));
      if (read.items[0].kind != Argument::kConstant) read.kind = Argument::kWrapped;
      if (read.kind == Argument::kConstant) read.constant = wrapped(read.items[0].constant.toScalar());
    } else if (kind == "list") {
      read = list(row, operands);
    } else {
      read.constant = literal(kind, row);
    }
    return read;
  }

  Argument list(Row row, std::vector<WindowId>& operands) {
    const c10::TypePtr types[] = {c10::IntType::get(),    c10::FloatType::get(),  c10::BoolType::get(),
                                  c10::NumberType::get(), c10::TensorType::get(), c10::OptionalType::ofTensor()};
    Argument read;
    read.item_type = types[position(row.text(1), {"int", "float", "bool", "number", "Tensor", "Optional[Tensor]"})];
    c10::impl::GenericList constants(read.item_type);
    for (const py::handle item : row[2]) {
      read.items.push_back(argument(Row{item}, operands));
      constants.push_back(read.items.back().constant);
      if (read.items.back().kind != Argument::kConstant) read.kind = Argument::kList;
    }
    if (read.kind == Argument::kConstant) read.constant = std::move(constants);
    return read;
  }

  c10::IValue literal(std::string_view kind, Row row) const {
    if (kind == "none") return {};
    if (kind == "bool") return row[1].cast<bool>();
    if (kind == "float") return row[1].cast<double>();
    if (kind == "complex") return c10::complex<double>(row[1].cast<double>(), row[2].cast<double>());
    if (kind == "str") return row[1].cast<std::string>();
    if (kind == "device") return c10::Device(row[1].cast<std::string>());
    if (kind == "generator") return program_.generators[position(row[1], program_.generators.size())];
    TORCH_CHECK(kind == "torch", kind, " is unknown");
    return torch_constant(row[1]);
  }

  // ["aten", name, overload, arguments, results, written, is_random]
  AtenCall aten_call(Row row, Instruction& instruction) {
    const std::string name = "aten::" + row[1].cast<std::string>(), overload = row[2].cast<std::string>();
    AtenCall call{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()), {}, {}, {}};
    instruction.is_random = row[6].cast<bool>();
    for (const py::handle each : row[3]) call.arguments.push_back(argument(Row{each}, call.operands));
    TORCH_CHECK(call.arguments.size() == call.op.schema().arguments().size(), name, " has other arguments");
    for (const WindowId each : windows(row[5])) instruction.written.push_back(each);
    for (const py::handle each : row[4]) {
      call.results.push_back(each.is_none() ? kNone : window(each));
      if (!each.is_none()) instruction.written.push_back(call.results.back());
    }
    instruction.touched.insert(instruction.touched.end(), call.operands.begin(), call.operands.end());
    return call;
  }

  // ["kernel", name, writes, reads, ints, floats, otherwise, remark]
  KernelCall kernel_call(Row row, Instruction& instruction) {
    KernelCall call{0, instruction.written = windows(row[2]), {}};
    for (const WindowId each : instruction.touched = windows(row[3])) call.operands.push_back(each);
    const Prepare draw = draws::find(row.text(1));
    Signature signature{draw ? draw : find_kernel_(row[1].cast<std::string>().c_str()), call.operands, sizes(row[4]),
                        row[5].cast<std::vector<double>>()};
    TORCH_CHECK(signature.prepare, "the kernel ", row.text(1), " is unknown");
    std::vector<Index> key{reinterpret_cast<Index>(signature.prepare), Index(signature.ints.size()),
                           Index(signature.floats.size())};
    key.insert(key.end(), signature.ints.begin(), signature.ints.end());
    for (const double each : signature.floats) key.push_back(c10::bit_cast<Index>(each));
    for (const WindowId id : call.operands) {
      const Window& operand = program_.windows[id];
      TORCH_CHECK(!operand.is_lazy(), "a kernel is given a lazy window");
      key.insert(key.end(), {Index(operand.dtype), Index(operand.sizes.size())});
      key.insert(key.end(), operand.sizes.begin(), operand.sizes.end());
      key.insert(key.end(), operand.strides.begin(), operand.strides.end());
    }
    const auto [found, is_new] = signatures_.emplace(std::move(key), program_.signatures.size());
    if (is_new) program_.signatures.push_back(std::move(signature));
    call.signature = found->second;
    if (!row[6].is_none()) call.otherwise = aten_call(Row{row[6]}, instruction);
    return call;
  }

  void add_instruction(Row row) {
    const int at = program_.instructions.size();
    Instruction& added = program_.instructions.emplace_back();
    const std::string_view kind = row.text(0);
    if (kind == "kernel") {
      added.what = kernel_call(row, added);
    } else if (kind == "aten") {
      added.what = aten_call(row, added);
    } else if (kind == "arithmetic") {
      Arithmetic arithmetic{position(row.text(1), arithmetic::kNames), number(row[2]), {}};
      for (const py::handle each : row[3]) arithmetic.operands.push_back(argument(Row{each}, added.touched));
      TORCH_CHECK(!arithmetic.operands.empty(), "arithmetic has no operands");
      added.written = {arithmetic.out};
      added.what = std::move(arithmetic);
    } else if (kind == "check") {
      added.what = Check{number(row[1]), row[2].cast<Index>(), row[3].cast<Index>()};
      added.touched = {std::get<Check>(added.what).window};
      program_.end_of_undoing = at;
    } else if (kind == "commit") {
      added.what = Commit{};
      program_.commit = program_.end_of_undoing = at;
    } else if (kind == "undo") {
      added.what = Undo{aten_call(Row{row[1]}, added)};
      for (const WindowId each : added.written) buffer_of(each).is_journalled = true;
      program_.undos.push_back(at);
    } else {
      TORCH_CHECK(kind == "bump", kind, " is unknown");
      added.what = Bump{position(row[1], program_.buffers.size()), row[2].cast<int>()};
      Buffer& bumped = program_.buffers[std::get<Bump>(added.what).buffer];
      bumped.version += row[2].cast<int>();
      bumped.is_written = true;
      program_.bumps.push_back(at);
    }
    note_uses(at, added);
  }

  // The operands of an Undo must live for as long as it may run.
  void keep_for_undoing() {
    const int end = program_.end_of_undoing;
    for (const int at : program_.undos) {
      TORCH_CHECK(at < end, "an undo comes after the last check");
      for (const WindowId id : program_.instructions[at].touched) {
        buffer_of(id).last = std::max(buffer_of(id).last, end);
        program_.instructions[end].touched.push_back(id);
      }
    }
  }

  void note_uses(int at, Instruction& instruction) {
    const auto* call = std::get_if<AtenCall>(&instruction.what);
    bool has_effect = instruction.is_random;
    for (const WindowId id : instruction.written) {
      Buffer& buffer = buffer_of(id);
      TORCH_CHECK(!buffer.constant.defined(), "a constant is written to");
      buffer.is_written = true;
      has_effect |= buffer.input != kNone;
      instruction.touched.push_back(id);
    }
    for (const WindowId id : instruction.touched) {
      Buffer& buffer = buffer_of(id);
      if (buffer.first == kNone) buffer.first = at, buffer.only_window = id;
      if (!call || buffer.only_window != id || program_.windows[id].is_number) buffer.only_window = kNone;
      buffer.last = at;
    }
    if (!has_effect && program_.first_effect == at) ++program_.first_effect;
  }

  Program program_;
  decltype(&fastexec_find_kernel) find_kernel_;
  std::map<std::vector<Index>, int> signatures_;
  const py::module torch_ = py::module::import("torch");
};

}  // namespace fastexec
