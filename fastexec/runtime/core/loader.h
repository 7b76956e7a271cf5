// Reads a program from its plain data, and checks every reference in it. planner.h checks the sizes.

#pragma once

#include <bit>
#include <map>

#include "arithmetic.h"
#include "program.h"

namespace fastexec {

// `Data` is a handle of a JSON value. Its `[]`, `items`, `size`, `text`, `integer`, `real` and `boolean` throw if the
// value is of another kind. A runtime derives from this class, to say what its kernels, dtypes and operators are.
template <class Data>
class Loader {
 public:
  explicit Loader(Program& program) : program_(program) {}
  virtual ~Loader() = default;

  void load(Data data) {
    const size_t input_count = data["inputs"].size();
    for (const Data row : data["sizes"].items()) add_expression(row, input_count);
    program_.conditions = sizes(data["conditions"]);
    for (const Data row : data["buffers"].items()) add_buffer(row);
    for (const Data row : data["windows"].items()) add_window(row);
    program_.inputs = windows(data["inputs"]);
    program_.outputs = windows(data["outputs"]);
    for (int input = input_count - 1; input >= 0; --input) buffer_of(program_.inputs[input]).input = input;
    for (const Data row : data["instructions"].items()) add_instruction(row);
    keep_for_undoing();
    for (const WindowId output : program_.outputs) {
      Buffer& buffer = buffer_of(output);
      require(buffer.input == kNone && !buffer.constant, "an output is not made by the program");
      const bool is_shared = std::exchange(buffer.is_output, true);
      if (is_shared || buffer.only_window != output || program_.windows[output].is_number) buffer.only_window = kNone;
    }
  }

 protected:
  virtual Prepare find_kernel(const std::string& name) = 0;
  virtual ElementType element_type(std::string_view name) = 0;
  virtual std::span<char> constant(Data content) = 0;
  virtual Device device_named(std::string_view name) { refuse("there is no device ", name); }
  // Reads the operator and the arguments of an "aten" row, and lists the windows among them. Returns its entry.
  virtual int add_operator(Data row, std::vector<WindowId>& operands) = 0;

  static int position(Data id, size_t count) {
    const auto at = id.integer();
    require(at >= 0 && at < static_cast<Index>(count), "a reference is out of range");
    return at;
  }

  static int position(std::string_view name, std::span<const std::string_view> names) {
    const auto found = std::find(names.begin(), names.end(), name);
    require(found != names.end(), name, " is unknown");
    return found - names.begin();
  }

  static std::vector<int> positions(Data ids, size_t count) {
    std::vector<int> all;
    for (const Data id : ids.items()) all.push_back(position(id, count));
    return all;
  }

  SizeId size(Data id) const { return position(id, program_.expressions.size()); }
  WindowId window(Data id) const { return position(id, program_.windows.size()); }
  std::vector<SizeId> sizes(Data ids) const { return positions(ids, program_.expressions.size()); }
  std::vector<WindowId> windows(Data ids) const { return positions(ids, program_.windows.size()); }
  Buffer& buffer_of(WindowId id) { return program_.buffers[program_.windows[id].buffer]; }

  WindowId number(Data id) const {
    const Window& found = program_.windows[window(id)];
    require(!found.is_lazy(), "a number is read from a lazy window");
    const auto is_one = [&](SizeId size) {
      return program_.expressions[size].kind == Expression::kConstant && program_.expressions[size].first == 1;
    };
    require(std::all_of(found.sizes.begin(), found.sizes.end(), is_one), "a number has not one element");
    return window(id);
  }

 private:
  void add_expression(Data row, size_t input_count) {
    constexpr std::string_view names[] = {"constant", "+",  "*", "//",   "%",      "max",
                                          "min",      "==", "<", "size", "stride", "number"};
    Expression expression{static_cast<Expression::Kind>(position(row[0].text(), names)), row[1].integer(), 0};
    if (expression.kind >= Expression::kSize) {
      expression = {expression.kind, position(row[1], input_count), position(row[2], 64)};
      program_.symbols.push_back(program_.expressions.size());
    } else if (expression.kind != Expression::kConstant) {
      expression = {expression.kind, size(row[1]), size(row[2])};
    }
    program_.expressions.push_back(expression);
  }

  void add_buffer(Data row) {
    Buffer& buffer = program_.buffers.emplace_back();
    buffer.nbytes = size(row[0]);
    if (!row[1].is_none()) buffer.constant = constant(row[1]);
    if (row.size() > 2) buffer.device = device_named(row[2].text());
    program_.uses_devices |= buffer.meets_device = !buffer.device.is_host();
    require(buffer.device.is_host() || !buffer.constant, "a constant is on a device");
  }

  void add_window(Data row) {
    Window& added = program_.windows.emplace_back(
        Window{position(row[0], program_.buffers.size()), element_type(row[1].text()), row[2].boolean(),
               row[6].boolean(), row[7].boolean(), size(row[3]), sizes(row[4]), sizes(row[5])});
    require(added.sizes.size() == added.strides.size() && !(added.is_number && !added.sizes.empty()), "bad window");
    added.device = program_.buffers[added.buffer].device;
    require(added.device.is_host() || !added.is_number, "a number is on a device");
  }

  Arithmetic::Operand operand(Data row, Instruction& instruction) const {
    using Operand = Arithmetic::Operand;
    const std::string_view kind = row[0].text();
    if (kind == "int") return {Operand::kSize, size(row[1]), {}};
    if (kind == "bool") return {Operand::kConstant, kNone, row[1].boolean()};
    if (kind == "float") return {Operand::kConstant, kNone, row[1].real()};
    require(kind == "number", kind, " is no number");
    return {Operand::kWindow, instruction.touched.emplace_back(number(row[1])), {}};
  }

  // ["aten", name, overload, arguments, results, written, is_random]
  AtenCall aten_call(Data row, Instruction& instruction) {
    AtenCall call;
    call.entry = add_operator(row, call.operands);
    instruction.is_random = row[6].boolean();
    instruction.is_custom_op = row[1].text().find("::") != std::string_view::npos;
    for (const WindowId each : windows(row[5])) instruction.written.push_back(each);
    for (const Data each : row[4].items()) {
      call.results.push_back(each.is_none() ? kNone : window(each));
      if (!each.is_none()) instruction.written.push_back(call.results.back());
    }
    instruction.touched.insert(instruction.touched.end(), call.operands.begin(), call.operands.end());
    return call;
  }

  // ["kernel", name, writes, reads, ints, floats, otherwise, remark]
  KernelCall kernel_call(Data row, Instruction& instruction) {
    KernelCall call{0, instruction.written = windows(row[2]), {}};
    for (const WindowId each : instruction.touched = windows(row[3])) call.operands.push_back(each);
    Signature signature{find_kernel(std::string(row[1].text())), call.operands, sizes(row[4]), {}};
    for (const Data each : row[5].items()) signature.floats.push_back(each.real());
    require(signature.prepare != nullptr, "the kernel ", row[1].text(), " is unknown");
    std::vector<Index> key{reinterpret_cast<Index>(signature.prepare), Index(signature.ints.size()),
                           Index(signature.floats.size())};
    key.insert(key.end(), signature.ints.begin(), signature.ints.end());
    for (const double each : signature.floats) key.push_back(std::bit_cast<Index>(each));
    for (const WindowId id : call.operands) {
      const Window& operand = program_.windows[id];
      require(!operand.is_lazy(), "a kernel is given a lazy window");
      require(operand.device.is_host(), "a kernel is given a window on a device");
      key.insert(key.end(), {Index(operand.type.dtype.value_or(DType(kNone))), Index(operand.sizes.size())});
      key.insert(key.end(), operand.sizes.begin(), operand.sizes.end());
      key.insert(key.end(), operand.strides.begin(), operand.strides.end());
    }
    const auto [found, is_new] = signatures_.emplace(std::move(key), program_.signatures.size());
    if (is_new) program_.signatures.push_back(std::move(signature));
    call.signature = found->second;
    if (!row[6].is_none()) call.otherwise = aten_call(row[6], instruction);
    return call;
  }

  void add_instruction(Data row) {
    const int at = program_.instructions.size();
    Instruction& added = program_.instructions.emplace_back();
    const std::string_view kind = row[0].text();
    if (kind == "kernel") {
      added.what = kernel_call(row, added);
    } else if (kind == "aten") {
      added.what = aten_call(row, added);
    } else if (kind == "arithmetic") {
      Arithmetic arithmetic{position(row[1].text(), arithmetic::kNames), number(row[2]), {}};
      for (const Data each : row[3].items()) arithmetic.operands.push_back(operand(each, added));
      require(!arithmetic.operands.empty(), "arithmetic has no operands");
      require(program_.windows[arithmetic.out].device.is_host(), "arithmetic writes to a device");
      added.written = {arithmetic.out};
      added.what = std::move(arithmetic);
    } else if (kind == "check") {
      added.what = Check{number(row[1]), row[2].integer(), row[3].integer()};
      added.touched = {std::get<Check>(added.what).window};
      program_.end_of_undoing = at;
    } else if (kind == "commit") {
      added.what = Commit{};
      program_.commit = program_.end_of_undoing = at;
    } else if (kind == "undo") {
      added.what = Undo{aten_call(row[1], added)};
      for (const WindowId each : added.written) buffer_of(each).is_journalled = true;
      program_.undos.push_back(at);
    } else {
      require(kind == "bump", kind, " is unknown");
      added.what = Bump{position(row[1], program_.buffers.size()), position(row[2], kMostBumps)};
      Buffer& bumped = program_.buffers[std::get<Bump>(added.what).buffer];
      bumped.version += std::get<Bump>(added.what).times;
      require(bumped.version < kMostBumps, "a version is too high");
      bumped.is_written = true;
      program_.bumps.push_back(at);
    }
    note_uses(at, added);
  }

  // The operands of an Undo must live for as long as it may run.
  void keep_for_undoing() {
    const int end = program_.end_of_undoing;
    for (const int at : program_.undos) {
      require(at < end, "an undo comes after the last check");
      for (const WindowId id : program_.instructions[at].touched) {
        buffer_of(id).last = std::max(buffer_of(id).last, end);
        program_.instructions[end].touched.push_back(id);
      }
    }
  }

  void note_uses(int at, Instruction& instruction) {
    const auto* call = std::get_if<AtenCall>(&instruction.what);
    bool has_effect = instruction.is_random || instruction.is_custom_op;
    for (const WindowId id : instruction.written) {
      Buffer& buffer = buffer_of(id);
      require(!buffer.constant, "a constant is written to");
      buffer.is_written = true;
      has_effect |= buffer.input != kNone;
      instruction.touched.push_back(id);
    }
    const auto is_on_device = [&](WindowId id) { return !program_.windows[id].device.is_host(); };
    const bool calls_device = call && std::any_of(instruction.touched.begin(), instruction.touched.end(), is_on_device);
    for (const WindowId id : instruction.touched) {
      Buffer& buffer = buffer_of(id);
      buffer.meets_device |= (calls_device || instruction.is_custom_op) && !program_.windows[id].is_number;
      if (buffer.first == kNone) buffer.first = at, buffer.only_window = id;
      if (!call || buffer.only_window != id || program_.windows[id].is_number) buffer.only_window = kNone;
      buffer.last = at;
    }
    if (!has_effect && program_.first_effect == at) ++program_.first_effect;
  }

  static constexpr int kMostBumps = 1 << 30;

  Program& program_;
  std::map<std::vector<Index>, int> signatures_;
};

}  // namespace fastexec
