// Reads a program from Python's lists, with its operators and their arguments. core/loader.h reads the rest.

#pragma once

#include <ATen/ScalarOps.h>
#include <dlfcn.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>

#include "arithmetic.h"
#include "core/loader.h"
#include "devices.h"
#include "draws.h"
#include "program.h"

namespace fastexec {

inline at::Tensor wrapped(const c10::Scalar& number) {
  at::Tensor tensor = c10::scalar_to_tensor(number);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

// A part of what `json.loads` has made of a program. The whole must outlive it.
struct PythonData {
  py::handle object;

  size_t size() const {
    require(PyList_Check(object.ptr()), "a list is missing");
    return PyList_GET_SIZE(object.ptr());
  }
  PythonData operator[](int at) const {
    require(size_t(at) < size(), "a row is too short");
    return {PyList_GET_ITEM(object.ptr(), at)};
  }
  PythonData operator[](const char* key) const { return {py::object(object[key])}; }
  c10::SmallVector<PythonData, 8> items() const {
    c10::SmallVector<PythonData, 8> all;
    for (int at = 0, count = size(); at < count; ++at) all.push_back((*this)[at]);
    return all;
  }
  bool is_none() const { return object.is_none(); }
  bool boolean() const { return object.cast<bool>(); }
  Index integer() const { return object.cast<Index>(); }
  double real() const { return object.cast<double>(); }
  std::string_view text() const { return object.cast<std::string_view>(); }
};

class TorchLoader final : public Loader<PythonData> {
 public:
  TorchLoader(TorchProgram& program, const std::string& kernel_library) : Loader(program), program_(program) {
    void* library = dlopen(kernel_library.c_str(), RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(library, dlerror());
    find_kernel_ = reinterpret_cast<decltype(find_kernel_)>(dlsym(library, "fastexec_find_kernel"));
    TORCH_CHECK(find_kernel_, kernel_library, " has no kernels");
  }

 private:
  Prepare find_kernel(const std::string& name) override {
    const Prepare draw = draws::find(name);
    return draw ? draw : find_kernel_(name.c_str());
  }

  ElementType element_type(std::string_view name) override {
    const c10::ScalarType dtype = torch_constant(name).toScalarType();
    return {dtype_named(name), int(c10::elementSize(dtype)), int(dtype)};
  }

  std::span<char> constant(PythonData content) override {
    const auto bytes = py::module::import("base64").attr("b64decode")(content.object).cast<std::string>();
    program_.constants.emplace_back(at::detail::empty_cpu({static_cast<Index>(bytes.size())}, c10::kByte));
    char* const data = static_cast<char*>(program_.constants.back().data_ptr());
    std::copy(bytes.begin(), bytes.end(), data);
    return {data, bytes.size()};
  }

  Device device_named(std::string_view name) override {
    const c10::Device device{std::string(name)};
    return {static_cast<int8_t>(device.type()), device.index()};
  }

  int add_operator(PythonData row, std::vector<WindowId>& operands) override {
    const std::string given(row[1].text()), overload(row[2].text());
    const std::string name = given.find("::") == std::string::npos ? "aten::" + given : given;
    Operator added{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()), {}, name != given};
    for (const PythonData each : row[3].items()) added.arguments.push_back(argument(each, operands));
    TORCH_CHECK(added.arguments.size() == added.op.schema().arguments().size(), name, " has other arguments");
    // A device's kernels for these advance the versions of what they write to. The program has Bumps for that.
    if (name.starts_with("aten::_foreach_") && name.ends_with("_")) {
      for (Argument& item : added.arguments[0].items) {
        if (item.kind == Argument::kTensor && !program_.windows[item.id].device.is_host()) item.kind = Argument::kAlias;
      }
    }
    if (!added.is_aten && !name.starts_with("fastexec::")) {
      added.custom_name = added.op.operator_name();
      for (Argument& each : added.arguments) make_alias(each);
    }
    program_.operators.push_back(std::move(added));
    return program_.operators.size() - 1;
  }

  // A custom op passes through autograd, which must not record it. An alias needs no gradient.
  static void make_alias(Argument& argument) {
    if (argument.kind == Argument::kTensor) argument.kind = Argument::kAlias;
    for (Argument& item : argument.items) make_alias(item);
  }

  // A dtype, a layout or a memory format, as the dispatcher takes it.
  c10::IValue torch_constant(std::string_view name) const {
    const py::object found = torch_.attr(py::str(name));
    if (THPDtype_Check(found.ptr())) return reinterpret_cast<THPDtype*>(found.ptr())->scalar_type;
    if (THPLayout_Check(found.ptr())) return reinterpret_cast<THPLayout*>(found.ptr())->layout;
    TORCH_CHECK(THPMemoryFormat_Check(found.ptr()), "a constant of torch is unknown");
    return reinterpret_cast<THPMemoryFormat*>(found.ptr())->memory_format;
  }

  Argument argument(PythonData row, std::vector<WindowId>& operands) {
    const std::string_view kind = row[0].text();
    Argument read;
    if (kind == "tensor" || kind == "number") {
      read.kind = kind == "tensor" ? Argument::kTensor : Argument::kNumber;
      operands.push_back(read.id = kind == "tensor" ? window(row[1]) : number(row[1]));
    } else if (kind == "int") {
      const Expression& expression = program_.expressions[read.id = size(row[1])];
      read.constant = expression.first;
      read.kind = expression.kind == Expression::kConstant ? Argument::kConstant : Argument::kSize;
    } else if (kind == "wrapped") {
      read.items.push_back(argument(row[1], operands));
      if (read.items[0].kind != Argument::kConstant) read.kind = Argument::kWrapped;
      if (read.kind == Argument::kConstant) read.constant = wrapped(read.items[0].constant.toScalar());
    } else if (kind == "list") {
      read = list(row, operands);
    } else {
      read.constant = literal(kind, row);
    }
    return read;
  }

  Argument list(PythonData row, std::vector<WindowId>& operands) {
    // Boxed fallbacks know a list of optional tensors by this very object.
    const c10::TypePtr types[] = {c10::IntType::get(),    c10::FloatType::get(),
                                  c10::BoolType::get(),   c10::NumberType::get(),
                                  c10::TensorType::get(), c10::getTypePtr<std::optional<at::Tensor>>()};
    constexpr std::string_view names[] = {"int", "float", "bool", "number", "Tensor", "Optional[Tensor]"};
    Argument read;
    read.item_type = types[position(row[1].text(), names)];
    c10::impl::GenericList constants(read.item_type);
    for (const PythonData item : row[2].items()) {
      read.items.push_back(argument(item, operands));
      constants.push_back(read.items.back().constant);
      if (read.items.back().kind != Argument::kConstant) read.kind = Argument::kList;
    }
    if (read.kind == Argument::kConstant) read.constant = std::move(constants);
    return read;
  }

  c10::IValue literal(std::string_view kind, PythonData row) const {
    if (kind == "none") return {};
    if (kind == "bool") return row[1].boolean();
    if (kind == "float") return row[1].real();
    if (kind == "complex") return c10::complex<double>(row[1].real(), row[2].real());
    if (kind == "str") return std::string(row[1].text());
    if (kind == "device") return c10::Device(std::string(row[1].text()));
    if (kind == "generator") return program_.generators[position(row[1], program_.generators.size())];
    TORCH_CHECK(kind == "torch", kind, " is unknown");
    return torch_constant(row[1].text());
  }

  TorchProgram& program_;
  decltype(&fastexec_find_kernel) find_kernel_;
  const py::module torch_ = py::module::import("torch");
};

}  // namespace fastexec
